"""Vector environments behind one interface, whichever library runs them."""

from frugalrl.envs.base import Envs, Episode, Step
from frugalrl.envs.lookup import make_envs

__all__ = ["Envs", "Episode", "Step", "make_envs"]

"""Vector environments behind one interface, whichever library runs them."""

from frugalrl.envs.base import Envs, Episode, Step
from frugalrl.envs.lookup import make_envs
from frugalrl.envs.spec import ArraySpec, Spec

__all__ = ["ArraySpec", "Envs", "Episode", "Spec", "Step", "make_envs"]

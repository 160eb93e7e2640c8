"""Vector environments behind one interface, whichever library runs them.

Importing this does not import JAX, which worker processes would otherwise wait for.
"""

from frugalrl.envs.base import Envs
from frugalrl.envs.making import make_envs
from frugalrl.envs.spec import ArraySpec, Inputs, Layout, Spec
from frugalrl.envs.steps import Episode, Step

__all__ = ["ArraySpec", "Envs", "Episode", "Inputs", "Layout", "Spec", "Step", "make_envs"]

"""What the scripts share: flags, environments and a run's life. Only these names are public.

Each is imported at its first use, so that a report or a lone replay does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from frugalrl.compute import xla_flags

if TYPE_CHECKING:
    from frugalrl.cli.main import main
    from frugalrl.compat import Run
    from frugalrl.compute.jax_settings import call_once
    from frugalrl.envs import Envs, Step, make_envs
    from frugalrl.errors import UsageError
    from frugalrl.flags import (
        ActorArgs,
        Count,
        Fraction,
        NonNegative,
        Positive,
        Range,
        RunArgs,
        Whole,
        divisors,
        require_divisor,
    )
    from frugalrl.run.evaluation import evaluate_saved

_NAMES = {
    "cli.main": "main",
    "compat": "Run",
    "compute.jax_settings": "call_once",
    "run.evaluation": "evaluate_saved",
    "envs": "Envs Step make_envs",
    "errors": "UsageError",
    "flags": "ActorArgs Count Fraction NonNegative Positive Range RunArgs "
    "Whole divisors require_divisor",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_MODULES)

xla_flags.apply()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'frugalrl' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"frugalrl.{_MODULES[name]}"), name)
    return value

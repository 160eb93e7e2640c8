"""What the scripts share: flags, environments and a run's life. Only these names are public.

Each is imported at its first use, so that a report or a lone replay does not wait for JAX.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from frugalrl.compute import interrupts, xla_flags

if TYPE_CHECKING:
    from frugalrl.cli.loading import load
    from frugalrl.cli.main import main
    from frugalrl.compute.convolution import Conv
    from frugalrl.compute.periodic import every
    from frugalrl.compute.updates import jit_update
    from frugalrl.envs import ArraySpec, Envs, Inputs, Layout, Spec, Step, make_envs
    from frugalrl.errors import UsageError
    from frugalrl.flags import (
        ActorArgs,
        AlgorithmArgs,
        Count,
        Formerly,
        Fraction,
        NonNegative,
        OffPolicyArgs,
        Positive,
        Range,
        RunArgs,
        Size,
        Whole,
        divisors,
        require_divisor,
    )
    from frugalrl.logs.timing import timed
    from frugalrl.run.algorithm import Algorithm, Workers
    from frugalrl.run.training import TrainingRun, open_run
    from frugalrl.storage.rollout import Rollout

_NAMES = {
    "cli.loading": "load",
    "cli.main": "main",
    "compute.convolution": "Conv",
    "compute.periodic": "every",
    "compute.updates": "jit_update",
    "envs": "ArraySpec Envs Inputs Layout Spec Step make_envs",
    "errors": "UsageError",
    "flags": (
        "ActorArgs AlgorithmArgs OffPolicyArgs RunArgs Formerly Range "
        "Count Fraction NonNegative Positive Size Whole divisors require_divisor"
    ),
    "logs.timing": "timed",
    "run.algorithm": "Algorithm Workers",
    "run.training": "TrainingRun open_run",
    "storage.rollout": "Rollout",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_MODULES)

if sys.platform == "win32":  # a run needs POSIX's file locks and signals
    raise ImportError(
        "FrugalRL does not run on Windows itself. Install it inside WSL2 (`wsl --install`), "
        "where it can use an NVIDIA card too."
    )

interrupts.guard_imports()
xla_flags.apply()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'frugalrl' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"frugalrl.{_MODULES[name]}"), name)
    return value

"""What the scripts share: flags, environments and a run's life. Only these names are public."""

from frugalrl import jax_settings
from frugalrl.cli import main
from frugalrl.envs import Envs, Step, make_envs
from frugalrl.errors import UsageError
from frugalrl.evaluation import evaluate_saved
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
from frugalrl.jax_settings import call_once
from frugalrl.run import Run

jax_settings.apply()

__all__ = [
    "ActorArgs",
    "Count",
    "Envs",
    "Fraction",
    "NonNegative",
    "Positive",
    "Range",
    "Run",
    "RunArgs",
    "Step",
    "UsageError",
    "Whole",
    "call_once",
    "divisors",
    "evaluate_saved",
    "main",
    "make_envs",
    "require_divisor",
]

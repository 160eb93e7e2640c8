"""What the scripts share: flags, environments and a run's life. Only these names are public."""

import os

from frugalrl.cli import main
from frugalrl.envs import Envs, Step, make_envs
from frugalrl.errors import UsageError
from frugalrl.evaluation import evaluate_saved
from frugalrl.flags import Count, Fraction, NonNegative, Positive, Range, RunArgs, Whole
from frugalrl.run import Run

# JAX would otherwise take 75% of a GPU at its first use, and a second run could not start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = [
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
    "evaluate_saved",
    "main",
    "make_envs",
]

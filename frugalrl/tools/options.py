"""Numbers in the options of sweep.py and report.py."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from frugalrl.flags import whole_number


def at_least(lowest: int) -> Callable[[str], int]:
    """For argparse, a whole number."""

    def read(text: str) -> int:
        with suppress(ValueError):
            if (number := whole_number(text)) >= lowest:
                return number
        raise argparse.ArgumentTypeError(f"{text!r} is not one whole number, {lowest} or more")

    return read


def within(allowed: Any) -> Callable[[str], float]:
    """For argparse, a number of a type such as `Positive`."""
    [limits] = allowed.__metadata__

    def read(text: str) -> float:
        with suppress(ValueError):
            if math.isfinite(number := float(text)) and limits.low <= number <= limits.high:
                return number
        raise argparse.ArgumentTypeError(f"{text!r} is not {limits.wording}")

    return read

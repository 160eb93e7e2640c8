"""Scores as text."""

import math


def score_text(x: float) -> str:
    """With three significant digits or more: 18.0, -168, 15,909, 0.950, 0.000123, 1.23e-09."""
    if x == 0:
        return "0.0"
    if not math.isfinite(x):
        return str(x)
    scientific = f"{x:.2e}"
    exponent = int(scientific.partition("e")[2])  # after rounding, so that 99.96 is 100
    return f"{x:,.{max(2 - exponent, 0)}f}" if -6 <= exponent < 12 else scientific

"""The numbers that an episode's info holds."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from frugalrl.envs.faults import warn_once


def number(value: Any) -> float | None:
    """None unless it is one finite number or boolean."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    is_number = isinstance(value, int | float) and abs(value) < math.inf
    return float(value) if is_number else None


def episode_numbers(
    env_id: str, last_info: Mapping[str, Any], best_success: float, keys: tuple[str, ...]
) -> dict[str, float]:
    """`is_success` counts at the end, as in Fetch, and `success` at any step, as in MetaWorld."""
    numbers = {}
    for key in keys:
        if key not in last_info:
            known = ", ".join(map(str, last_info)) or "none"
            problem = f"is not in the info of {env_id} at an episode's end"
            _warn_of(key, problem, f" Its keys: {known}")
        elif (value := number(last_info[key])) is None:
            _warn_of(key, f"is not a finite number in the info of {env_id}", "")
        else:
            numbers[key] = value
    if (at_the_end := number(last_info.get("is_success"))) is not None:
        numbers["success"] = at_the_end
    elif not math.isnan(best_success):
        numbers["success"] = float(best_success)
    return numbers


def row_of(columns: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's share of envpool's info."""
    return {
        key: row_of(column, index) if isinstance(column, dict) else np.asarray(column)[index]
        for key, column in columns.items()
    }


_first_details: dict[tuple[str, str], str] = {}


def _warn_of(key: str, problem: str, details: str) -> None:
    details = _first_details.setdefault((key, problem), details)  # an info's keys may vary
    warn_once(f"--log-info {key} {problem}.{details}")

"""From `--grid` and `--seeds` as typed to the combinations, and a folder's name for each run."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from frugalrl.credentials import hidden
from frugalrl.errors import UsageError
from frugalrl.flags import as_one_word, flag

MAX_RUNS = 10_000
_MAX_NAME = 150
_NOT_IN_A_SWEEP = ("run_dir", "evaluate", "resume_from", "dry_run", "help")


def read_axes(typed: Sequence[str], fixed: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's values. `fixed` are the words after `--`."""
    axes: dict[str, list[str]] = {}
    for text in typed:
        name, _, listed = text.partition("=")
        name = name.strip().lstrip("-").replace("-", "_")
        # A comma within brackets belongs to one value, as in [64, 64].
        values = [v.strip() for v in re.findall(r"(?:[(\[].*?[)\]]|[^,])+", listed) if v.strip()]
        if not (name.isidentifier() and values):
            raise UsageError(f"--grid {text}: write it as in --grid learning-rate=1e-4,3e-4")
        if any(re.fullmatch(r"0\d+", value) for value in values):
            raise UsageError(f"--grid {text}: commas part values, so write 10000 and 0.001")
        if any(hidden(f"{name}={x}") != f"{name}={x}" or hidden(x) != x for x in values):
            raise UsageError(
                f"--grid {flag(name)}: values name folders, so give credentials after --"
            )
        if name in axes:
            raise UsageError(f"--grid has {flag(name)} twice. Give all its values in one.")
        axes[name] = values
    named = {word.partition("=")[0].replace("_", "-") for word in fixed}
    for name in axes:
        if named & {flag(name), flag(f"no_{name}")}:
            raise UsageError(f"{flag(name)} is both in --grid and after --")
    for name in _NOT_IN_A_SWEEP:
        if name in axes or flag(name) in named:
            raise UsageError(f"the script's {flag(name)} does not go with a sweep")
    return axes


def combinations(axes: Mapping[str, list[str]], seeds: int) -> list[list[str]]:
    """The flags of each."""
    if (runs := seeds * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UsageError(f"--grid and --seeds make {runs:,} runs; the most is {MAX_RUNS:,}")
    columns = [[f"{flag(name)}={value}" for value in values] for name, values in axes.items()]
    return [list(row) for row in itertools.product(*columns)]


def run_name(values: Mapping[str, Any]) -> str:
    """From values as the script read them, so that 1e-4 and 0.0001 are one run."""
    parts = [
        f"{flag(name)[2:]}={quote(as_one_word(values[name]), safe='')}"
        for name in sorted(values, key=lambda name: (name == "seed", name))
    ]
    if len(name := "__".join(parts)) > _MAX_NAME:
        return f"{name[: _MAX_NAME - 18]}__{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name

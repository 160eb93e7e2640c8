"""The runs that a sweep is to have, so that a report can count those that left no results."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from frugalrl.storage import files

NAME = ".frugalrl-sweep.json"
LOG = "output.log"
_RUN_NAME = re.compile(r"((?:.*__)?)seed=(\d+)")


def write(out: Path, names: Iterable[str]) -> None:
    """For each script's folder. A later command's plan takes the place of this one."""
    runs = [out / name for name in names]
    for home in {run.parent for run in runs}:
        home.mkdir(exist_ok=True)
        files.write_json(home / NAME, {"runs": [run.name for run in runs if run.parent == home]})


def runs_in(home: Path) -> set[Path]:
    """Those of the last command, and those that any command started."""
    runs = {log.parent for log in home.glob(f"*seed=*/{LOG}")}
    with suppress(OSError, ValueError, KeyError, TypeError):
        runs |= {home / Path(name).name for name in json.loads((home / NAME).read_bytes())["runs"]}
    return runs


def setting_and_seed(run: Path) -> tuple[tuple[Path, str], int] | None:
    """From the name that `grid.run_name` gave it, unless that was cut short."""
    if parts := _RUN_NAME.fullmatch(run.name):
        return (run.parent.resolve(), parts[1]), int(parts[2])
    return None

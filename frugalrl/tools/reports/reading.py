"""Finds run folders, and reads what a report needs of them. They may still be training."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from frugalrl.errors import UsageError
from frugalrl.storage import code, config, folder
from frugalrl.tools.reports import baseline_tasks, baselines, logs, smoothing
from frugalrl.tools.sweeps import plan


@dataclass(eq=False)
class Record:
    path: Path
    config: config.Config
    code: dict[str, str]  # the fingerprint of each module and input, and under "" of the script
    state: str  # finished, unfinished, failed or missing
    steps: int
    points: np.ndarray  # [episodes, 3]: step, wall time and return
    restarts: np.ndarray  # [restarts, 2]: step and wall time
    seconds: dict[str, float]  # by phase
    speed: float
    returns: np.ndarray | None = None  # of its best model, once that has played
    is_baseline: bool = False  # a curve alone, as of another library
    is_smoothed: bool = False  # whether its points are means of 100 episodes already
    window: str = smoothing.RECENT

    @cached_property
    def curve(self) -> np.ndarray:
        return self.points if self.is_smoothed else smoothing.smoothed(self.points, self.window)


def read_all(
    folders: Sequence[Path], tasks_of_baselines: Mapping[Path, str] | None = None
) -> tuple[list[Record], list[str], list[str]]:
    """The runs in or under these, a note for each that cannot be read, and other notes."""
    paths: dict[Path, Path] = {}
    planned: set[Path] = set()
    for given in folders:
        if not (found := list(_runs_under(given, planned))):
            raise UsageError(f"{given} {'holds no run' if given.is_dir() else 'is not a folder'}")
        paths |= {path.resolve(): path for path in found}
    runs: list[Record] = []
    notes: list[str] = []
    problems: list[str] = []
    env_ids: set[str] = set()
    find_task = partial(
        baseline_tasks.find, given=tasks_of_baselines or {}, env_ids=env_ids, notes=notes
    )
    for path in sorted(paths.values(), key=lambda path: not _is_ours(path)):
        try:
            if _is_ours(path):
                runs.append(_read(path, notes))
                env_ids.add(runs[-1].config["settings"]["env_id"].strip())
            elif (baseline := baselines.read(path, find_task, notes)) and len(baseline.returns):
                runs.append(as_record(path, baseline))
            else:
                tags = f"{baselines.CLEANRL_TAG} nor {baselines.SB3_TAG}"
                notes.append(f"Left out {path}: its events have neither {tags}")
        except UsageError as error:
            problems.append(str(error))
        except (OSError, ValueError, KeyError, TypeError) as error:
            problems.append(f"Left out {path}: {type(error).__name__}: {error}")
    if not runs:
        raise UsageError("\n".join(problems + notes))
    return runs + _absent(planned, runs, notes), problems, notes


def smoothed_alike(runs: list[Record]) -> list[Record]:
    """A curve that came smoothed lags, so the others of its task must lag as much to be fair."""
    if any(run.is_smoothed for run in runs):
        return [replace(run, window=smoothing.CUSTOMARY) for run in runs]
    return runs


def _absent(planned: set[Path], runs: list[Record], notes: list[str]) -> list[Record]:
    """A sweep's runs that left nothing to read still count as seeds of their settings."""
    read = {run.path.resolve() for run in runs}
    siblings = {name[0]: run for run in runs if (name := plan.setting_and_seed(run.path))}
    absent = []
    for path in sorted(
        {path.resolve(): path for path in planned if path.resolve() not in read}.values()
    ):
        state = "failed" if (path / folder.ERROR).exists() else "missing"
        if not (name := plan.setting_and_seed(path)) or not (sibling := siblings.get(name[0])):
            notes.append(f"The sweep's run {path} has no results.")
            continue
        described = sibling.config | {"settings": sibling.config["settings"] | {"seed": name[1]}}
        no_points, no_restarts = np.zeros((0, 3)), np.zeros((0, 2))
        absent.append(
            Record(path, described, sibling.code, state, 0, no_points, no_restarts, {}, 0)
        )
    return absent


def _runs_under(top: Path, planned: set[Path]) -> Iterator[Path]:
    """On its way, it adds the runs of each sweep to `planned`."""
    seen: set[Path] = set()
    for name, inside, names in os.walk(top, followlinks=True):
        is_run, real = _is_ours(Path(name)), Path(name).resolve()
        inside[:] = [] if is_run or real in seen else sorted(inside)
        seen.add(real)
        planned |= plan.runs_in(Path(name)) if inside else set()
        if is_run or any(file.startswith(folder.EVENTS) for file in names):
            yield Path(name)


def _is_ours(path: Path) -> bool:
    has_begun = (path / folder.METRICS).exists() or (path / folder.ERROR).exists()
    return has_begun and (path / config.NAME).exists()


def as_record(path: Path, baseline: baselines.Baseline) -> Record:
    curve, settings = baseline.returns, baseline.settings
    steps, seconds = int(curve[-1, 0]), float(curve[:, 1].max())
    return Record(
        path=path,
        config={"script": baseline.name, "settings": settings, "learning_flags": list(settings)},
        code={"": ""},
        state="finished" if steps >= 0.9 * settings.get("total_timesteps", 0) else "unfinished",
        steps=steps,
        points=curve,
        restarts=np.zeros((0, 2)),
        seconds={"other": seconds},
        speed=steps / seconds if seconds else 0,
        is_baseline=True,
        is_smoothed=baseline.is_smoothed,
    )


def _read(path: Path, notes: list[str]) -> Record:
    described = config.read(path, "Left out")
    rows = logs.rows(file, notes) if (file := path / folder.METRICS).exists() else []

    def table(having: str) -> np.ndarray:
        found = [(r["global_step"], r["wall_time"], r[having]) for r in rows if having in r]
        return np.array(sorted(found, key=lambda point: point[0]), float).reshape(-1, 3)

    summary = folder.read_summary(path) or _summary_so_far(rows)
    state = "failed" if (path / folder.ERROR).exists() else "unfinished"
    return Record(
        path=path,
        config=described,
        code=code.of_run(path, described).fingerprints() | described.get("inputs", {}),
        state="finished" if summary["finished"] else state,
        steps=summary["global_step"],
        points=table(logs.RETURN),
        restarts=table("charts/restarts")[:, :2],
        seconds=summary["seconds"],
        speed=summary.get("steps_per_second") or 0,
    )


def _summary_so_far(rows: list[dict[str, Any]]) -> dict[str, Any]:
    logged, then = [row for row in rows if "charts/SPS" in row], 0.0
    seconds: Any = Counter()
    for row in logged:
        span, then = row["wall_time"] - then, row["wall_time"]
        seconds.update({name[5:]: span * row[name] for name in row if name.startswith("time/")})
    working = then - seconds["evaluation"] - seconds["saving"]
    return {
        "finished": False,
        "global_step": rows[-1]["global_step"] if rows else 0,
        "seconds": dict(seconds),
        "steps_per_second": logged[-1]["global_step"] / working if working > 0 else 0,
    }

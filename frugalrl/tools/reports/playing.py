"""Has each run's copy of its script play its best model, and keeps the returns in its folder."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from frugalrl.compute import jobs
from frugalrl.storage import code, files, folder
from frugalrl.tools.board import Board
from frugalrl.tools.reports.reading import Record

_FOLDER = "evaluations"
_RAM_BYTES = 1e9  # for the libraries and the environments


def play_best_models(runs: Sequence[Record], episodes: int, at_once: int | None) -> list[str]:
    """Sets `returns` of each run that has a model. Returns a note for each that fails."""
    problems: list[str] = []
    waiting: dict[jobs.Job, tuple[Record, Path]] = {}

    def keep(job: jobs.Job) -> str:
        run, kept = waiting[job]
        results = [line for line in job.output.splitlines() if line.startswith('{"mean"')]
        if job.status or not results:
            problems.append(f"The best model of {run.path} did not play: {job.cause()}")
            return "not played"
        result = json.loads(results[-1])
        run.returns = np.array(result["returns"])
        with suppress(OSError):  # the folder may be someone else's
            kept.parent.mkdir(exist_ok=True)
            files.write(kept, results[-1].encode())
        return f"{result['mean']:,.1f} over {episodes:,} episodes"

    with tempfile.TemporaryDirectory() as logs, jobs.shared_compilations() as env:
        for number, run in enumerate(runs):
            if run.is_baseline or not (model := run.path / folder.BEST_MODEL).exists():
                continue
            digest = hashlib.sha256(model.read_bytes() + repr(run.code).encode()).hexdigest()
            kept = run.path / _FOLDER / f"{episodes}-episodes-{digest[:16]}.json"
            with suppress(OSError, ValueError):
                run.returns = np.array(json.loads(kept.read_bytes())["returns"])
                continue
            path, ram = run.path.resolve(), _RAM_BYTES + 4 * model.stat().st_size
            flags = [f"--evaluate={path}", f"--eval-episodes={episodes}"]
            command, log = [str(path / run.config["script"]), *flags], Path(logs) / str(number)
            own = env | {"PYTHONPATH": _module_path(run)}
            waiting[jobs.Job(path.name, command, log, ram, env=own)] = run, kept
        with Board("evaluations", len(waiting), keep) as board:
            jobs.run_all(list(waiting), at_once, watch=board)
    return problems


def _module_path(run: Record) -> str:
    folders = *code.search_path(run.path, run.config), os.environ.get("PYTHONPATH")
    return os.pathsep.join(filter(None, folders))

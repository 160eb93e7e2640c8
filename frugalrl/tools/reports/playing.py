"""Has each run's copy of its script play its best model, and keeps the returns in its folder."""

import hashlib
import itertools
import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from frugalrl.compute import jobs
from frugalrl.credentials import HIDDEN, hidden_flag
from frugalrl.flags import flag
from frugalrl.logs.numbers import score_text
from frugalrl.storage import files, folder, trust
from frugalrl.tools.board import Board
from frugalrl.tools.reports import Wishes
from frugalrl.tools.reports.reading import Record

_FOLDER = "evaluations"
_RAM_BYTES = 1e9  # for the libraries and the environments
# With -P, so that nothing is imported from the working folder, which may be a download.
_PROGRAM = f"""\
import sys
sys.path.append({str(trust.HOME)!r})
from frugalrl.cli.training_code import play
play()
"""


def play_best_models(runs: Sequence[Record], wishes: Wishes) -> list[str]:
    """Sets `returns` of each run that has a model. Returns a note for each that fails."""
    problems: list[str] = []
    episodes = wishes.episodes
    waiting: dict[jobs.Job, tuple[Record, Path]] = {}

    def take(run: Record, line: str) -> dict[str, Any]:
        result = json.loads(line)
        run.returns = np.array(result["returns"])
        if cut := result.get("cut"):
            limit = max(result["lengths"])
            problems.append(
                f"{cut} episodes of {run.path} had no end, and were cut at {limit:,} steps."
            )
        return result

    def keep(job: jobs.Job) -> str:
        run, kept = waiting[job]
        results = [line for line in job.output.splitlines() if line.startswith('{"mean"')]
        if job.status or not results:
            problems.append(f"The best model of {run.path} did not play: {job.cause()}")
            return "not played"
        result = take(run, results[-1])
        with suppress(OSError):  # the folder may be someone else's
            kept.parent.mkdir(exist_ok=True)
            files.write(kept, results[-1].encode())
        return f"{score_text(result['mean'])} over {episodes:,} episodes"

    with tempfile.TemporaryDirectory() as logs, jobs.shared_compilations() as env:
        for number, run in enumerate(runs):
            if run.is_baseline or not (model := run.path / folder.BEST_MODEL).exists():
                continue
            digest = hashlib.sha256(model.read_bytes() + repr(run.code).encode()).hexdigest()
            kept = run.path / _FOLDER / f"{episodes}-episodes-{digest[:16]}.json"
            with suppress(OSError, ValueError):
                take(run, kept.read_text())
                continue
            path, ram = run.path.resolve(), _RAM_BYTES + 4 * model.stat().st_size
            flags = [f"--evaluate={path}", f"--eval-episodes={episodes}"]
            command = ["-P", "-c", _PROGRAM, *flags, *_credentials(run, wishes.typed)]
            command += ["--trust-code"] * wishes.trusts_code
            waiting[jobs.Job(path.name, command, Path(logs) / str(number), ram, env=env)] = (
                run,
                kept,
            )
        with Board("evaluations", len(waiting), keep) as board:
            jobs.run_all(list(waiting), wishes.at_once, watch=board)
    return problems


def _credentials(run: Record, typed: Sequence[str]) -> list[str]:
    """Flags that give the run those of its own that are among the typed words."""
    joined = [f"{word}={after}" for word, after in itertools.pairwise(typed)]  # as in --token abc
    words = [*typed, *joined, *(f"--env-kwargs={word}" for word in typed)]
    given = {hidden_flag(word): word for word in words}
    settings = run.config["settings"].items()
    stored = [f"{flag(k)}={x}" for k, v in settings for x in (v if isinstance(v, list) else [v])]
    return [given[word] for word in stored if HIDDEN in word and word in given]

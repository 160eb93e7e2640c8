"""Trains a sweep's unfinished runs, and says how each ended."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from frugalrl.compute.jobs import Job
from frugalrl.compute.stopping import STOP_SIGNALS
from frugalrl.logs.terminal import say
from frugalrl.storage import folder
from frugalrl.tools.board import Board
from frugalrl.tools.sweeps.checking import Planned
from frugalrl.tools.sweeps.plan import LOG

_REFUSED = 2  # as when another process has the run
_NO_FAILURE = (0, 143, *(-number for number in STOP_SIGNALS))  # with a save, or before any work


def train(
    out: Path,
    runs: Sequence[Planned],
    env: Mapping[str, str],
    run_all: Callable[..., None],
) -> list[Job]:
    """Returns those that failed. `run_all` takes the jobs and `watch`."""
    steps = {run.name: run.steps for run in runs}
    jobs = [
        Job(run.name, [run.script, *run.flags], out / run.name / LOG, run.ram, run.gpu_memory, env)
        for run in runs
    ]

    def share_done(job: Job) -> float:
        return min((job.step or folder.last_step(job.log.parent)) / steps[job.name], 1)

    def outcome(job: Job) -> str:
        if job.status not in _NO_FAILURE:
            _mark_as_crashed(job)
            return f"FAILED: {job.cause()}"
        return (
            "finished"
            if folder.is_finished(job.log.parent)
            else f"stopped at {share_done(job):.0%}"
        )

    try:
        with Board("runs", len(jobs), outcome, share_done) as board:
            run_all(jobs, watch=board)
    finally:
        if not all(folder.is_finished(job.log.parent) for job in jobs):
            say("Repeat the command to continue the runs that are not finished.")
    return [job for job in jobs if job.status]


def _mark_as_crashed(job: Job) -> None:
    """A run that is killed cannot say so itself, and would pass for one that is still training."""
    run_dir = job.log.parent
    if job.status != _REFUSED and not folder.is_finished(run_dir):
        with suppress(OSError), (run_dir / folder.ERROR).open("x", encoding="utf-8") as file:
            print(job.cause(), file=file)

"""The progress of many jobs in the terminal: bars, or plain lines when the output is a file."""

import sys
import time
from collections.abc import Callable
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from frugalrl.compute.jobs import Job
from frugalrl.logs.terminal import console, say

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_REDRAWS = 1


class Board:
    """Give it to `run_all` as `watch`."""

    def __init__(
        self,
        what: str,
        total: int,
        outcome: Callable[[Job], str],
        share_done: Callable[[Job], float] = lambda job: 0,
    ) -> None:
        self._what, self._total, self._ended = what, total, 0
        self._outcome, self._share_done = outcome, share_done
        text = TextColumn("{task.description}", markup=False)
        self._bars = Progress(
            *(BarColumn(20), "{task.percentage:3.0f}%", TimeRemainingColumn(), text),
            console=console,
            auto_refresh=False,
            speed_estimate_period=600,
            transient=True,
            disable=not sys.stdout.isatty(),
        )
        self._all = self._bars.add_task(what, total=total)
        self._tasks: dict[Job, TaskID] = {}
        self._shown_at = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def __call__(self, running: list[Job], ended: list[Job]) -> None:
        for job in ended:
            self._ended += 1
            if job in self._tasks:
                self._bars.remove_task(self._tasks.pop(job))
            say(f"[{self._ended}/{self._total}] {job.name}: {self._outcome(job)}")
        period = _SECONDS_BETWEEN_LINES if self._bars.disable else _SECONDS_BETWEEN_REDRAWS
        if time.monotonic() - self._shown_at < period:
            return
        self._shown_at, shares = time.monotonic(), {job: self._share_done(job) for job in running}
        summary = f"{self._ended} of {self._total} {self._what} ended, {len(running)} running"
        if self._bars.disable:
            say(summary + "".join(f", {share:.0%}" for share in shares.values() if share))
            return
        for job, share in shares.items():
            if job not in self._tasks:
                self._tasks[job] = self._bars.add_task(job.name, total=1)
            self._bars.update(self._tasks[job], completed=share)
        done = self._ended + sum(shares.values())
        self._bars.update(self._all, completed=done, description=summary, refresh=True)

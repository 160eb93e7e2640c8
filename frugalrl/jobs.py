"""Commands side by side within the machine's cores, memory and GPUs, which all stop when told."""

import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from frugalrl import system
from frugalrl.signals import Stopper
from frugalrl.terminal import console, say

_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_REDRAWS = 1


@dataclass(eq=False)
class Job:
    name: str
    arguments: list[str]  # for this Python
    log: Path  # its output is added to this file
    ram: float = 0
    gpu_memory: float = 0
    env: Mapping[str, str] = field(default_factory=dict)
    step: int | None = None  # where its folder here lags behind it
    status: int | None = None
    output: str = ""  # once it has ended

    def cause(self) -> str:
        """Why it failed."""
        assert self.status is not None
        if self.status < 0:
            hint = ", perhaps for lack of memory" if self.status == -signal.SIGKILL else ""
            return f"ended by {signal.Signals(-self.status).name}{hint}"
        lines = [line for line in self.output.splitlines() if line.strip()]
        ours = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        if not ours and "Traceback (most recent call last):" in lines:
            last_frame = max(i for i, line in enumerate(lines) if line.startswith("  File "))
            ours = [line for line in lines[last_frame:] if not line.startswith(" ")][:1]
        return ours[-1] if ours else f"exit status {self.status}"


@dataclass(frozen=True)
class Place:
    slot: int
    gpu: str | None


@dataclass(frozen=True)
class Room:
    slots: int
    ram: float
    gpus: Mapping[str, float]  # free bytes, by their names in CUDA_VISIBLE_DEVICES

    def place_for(self, job: Job, running: Mapping[Job, Place]) -> Place | None:
        """A job alone always gets one: it has its own memory plan to refuse it."""
        slots = set(range(self.slots)) - {place.slot for place in running.values()}
        on_gpu = {gpu: [j for j, at in running.items() if at.gpu == gpu] for gpu in self.gpus}
        gpus = [
            gpu
            for gpu, others in on_gpu.items()
            if not others or sum(j.gpu_memory for j in (job, *others)) <= self.gpus[gpu]
        ]
        fits_ram = not running or sum(j.ram for j in (job, *running)) <= self.ram
        if not (slots and fits_ram and (gpus or not self.gpus)):
            return None
        return Place(min(slots), min(gpus, key=lambda gpu: len(on_gpu[gpu]), default=None))


def run_all(
    jobs: Sequence[Job],
    at_once: int | None = None,
    gpus: Mapping[str, float] | None = None,
    watch: Callable[[list[Job], list[Job]], None] = lambda running, ended: None,
) -> None:
    """On a signal, the jobs get a SIGTERM and time to save, and then this process exits."""
    slots = min(at_once or system.core_count(), len(jobs))
    room = Room(slots, system.free_memory()[0], gpus or {})
    waiting, places = deque(jobs), dict[Job, Place]()
    processes: dict[Job, tuple[subprocess.Popen[bytes], int]] = {}  # and where its output begins
    told: set[Job] = set()
    with Stopper(None) as stopper:
        try:
            while processes or (waiting and not stopper.signal):
                while waiting and not stopper.signal:
                    if not (place := room.place_for(waiting[0], places)):
                        break
                    places[job := waiting.popleft()] = place
                    processes[job] = start(job, place, slots)
                for job in processes.keys() - told if stopper.signal else ():
                    processes[job][0].terminate()
                    told.add(job)
                time.sleep(_POLL_SECONDS)
                ended = [job for job in processes if processes[job][0].poll() is not None]
                for job in ended:
                    finish(job, *processes.pop(job))
                    del places[job]
                watch(list(processes), ended)
        except Exception:
            for process, _ in processes.values():
                process.terminate()
            for process, _ in processes.values():
                process.wait()
            raise
        finally:  # a second Ctrl-C does not wait
            for job, started in processes.items():
                finish(job, *started)
    if stopper.signal:
        raise SystemExit(128 + stopper.signal)


@contextmanager
def shared_compilations() -> Iterator[dict[str, str]]:
    """The environment under which jobs compile each function once between them."""
    with TemporaryDirectory(prefix="frugalrl-") as folder:
        ours = {"JAX_COMPILATION_CACHE_DIR": folder}
        ours["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        yield {name: os.environ.get(name, value) for name, value in ours.items()}


def start(job: Job, place: Place, slots: int) -> tuple[subprocess.Popen[bytes], int]:
    env = {**os.environ, "PYTHONUNBUFFERED": "1", **job.env}
    if place.gpu is not None:
        env["CUDA_VISIBLE_DEVICES"] = place.gpu
    job.log.parent.mkdir(parents=True, exist_ok=True)
    with job.log.open("ab") as log:
        begins = log.tell()
        # In a session of its own, so that the terminal's Ctrl-C reaches only this process.
        process = subprocess.Popen(
            [sys.executable, *job.arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )
    if sys.platform == "linux":  # XLA and envpool would each spin threads on all cores
        cores = sorted(os.sched_getaffinity(0))
        shares = np.array_split(cores * math.ceil(slots / len(cores)), slots)
        with suppress(OSError):
            os.sched_setaffinity(process.pid, shares[place.slot].tolist())
    return process, begins


def finish(job: Job, process: subprocess.Popen[bytes], begins: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # what it started, such as an environment's game
    job.status = process.wait()
    with suppress(FileNotFoundError):
        job.output = job.log.read_bytes()[begins:].decode(errors="replace")


class Board:
    """Their progress in the terminal. Give it to `run_all` as `watch`."""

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

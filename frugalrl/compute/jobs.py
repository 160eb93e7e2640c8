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

import numpy as np

from frugalrl.compute import machine
from frugalrl.compute.stopping import Stopper

_POLL_SECONDS = 0.1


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
    slots = min(at_once or machine.core_count(), len(jobs))
    room = Room(slots, machine.free_memory()[0], gpus or {})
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

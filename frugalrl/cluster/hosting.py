"""A node's side of a sweep: one run, as a process of its own in a temporary folder."""

import fcntl
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from frugalrl.cluster import mirroring
from frugalrl.cluster.connecting import ray_module
from frugalrl.compute import jobs
from frugalrl.storage import folder

# Waits until its input closes, which it does however this process ends.
_CLEAN_UP = 'exec 3<&0; (read -r _ <&3; kill -KILL "-$1"; rm -rf "$2") >/dev/null 2>&1 &'

_core_locks: list[IO[bytes]] = []


def keep_to_own_cores(cpus: float) -> None:
    """Ray only counts CPUs, and XLA and envpool would spin threads on all of a node's cores."""
    if sys.platform != "linux" or cpus < 1:
        return
    ray, cores = ray_module(), sorted(os.sched_getaffinity(0))
    [node] = [n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id()]
    if node["Resources"].get("CPU", 0) < len(cores):  # other containers may use any of them
        return
    locks: dict[int, IO[bytes]] = {}
    for core in cores:
        with suppress(OSError):  # another process has it
            path = Path(tempfile.gettempdir(), f"frugalrl-{os.getuid()}-core-{core}")
            lock = path.open("ab")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locks[core] = lock
        if len(locks) == math.ceil(cpus):
            _core_locks.extend(locks.values())
            os.sched_setaffinity(0, locks)
            return


class News(NamedTuple):
    step: int
    changes: mirroring.Changes | None  # after a save, and at the end
    status: int | None
    output: str  # at the end


class Host:
    def __init__(self, name: str) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="frugalrl-"))
        self._run_dir = self._folder / "runs" / name
        self._run_dir.mkdir(parents=True)

    def where(self) -> str:
        return ray_module().util.get_node_ip_address()

    def append(self, name: str, piece: bytes) -> None:
        (path := self._run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece)

    def start(self, arguments: list[str], log: str, env: Mapping[str, str], cpus: float) -> None:
        self._snapshots = mirroring.Snapshots(self._run_dir, self._folder / "held")
        arguments = [*arguments, f"--run-dir={self._run_dir}"]
        self._job = jobs.Job(self._run_dir.name, arguments, self._run_dir / log, env=env)
        keep_to_own_cores(cpus)
        self._process, self._begins = jobs.start(self._job, jobs.Place(0, None), 1)
        self._cleaner = subprocess.Popen(
            ["sh", "-c", _CLEAN_UP, "sh", str(self._process.pid), str(self._folder)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def news(self, seconds: float) -> News:
        """Waits that long, unless the run ends. The changes can be read until the next call."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            jobs.finish(self._job, self._process, self._begins)
        is_due = self._job.status is not None or self._snapshots.has_new_checkpoint()
        changes = self._snapshots.take() if is_due else None
        return News(folder.last_step(self._run_dir), changes, self._job.status, self._job.output)

    def read(self, name: str, start: int, count: int) -> bytes:
        with (self._snapshots.held / name).open("rb") as file:
            file.seek(start)
            return file.read(count)

    def stop(self) -> None:
        self._process.terminate()

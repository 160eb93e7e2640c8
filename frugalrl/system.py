"""How many cores, and how much memory and disk, this process can take, and how it allocates."""

import ctypes
import math
import os
import platform
import resource
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

MadeT = TypeVar("MadeT")

# Where each version of cgroups is mounted, its limit, and the counters of what cannot be evicted.
_CGROUPS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_CPU_QUOTAS = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8  # from malloc.h
_LARGEST_KEPT = 256 * 2**20
_LEAST_FREE = 3e9  # below this, what is kept may be what a run lacks


def free_memory() -> tuple[int, str]:
    """The bytes, and what sets that limit."""
    limits = [(psutil.virtual_memory().available, "free RAM")]
    limits += [(room, "the container's limit") for room in room_in_cgroups()]
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if data_limit != resource.RLIM_INFINITY and psutil.LINUX:
        limits.append((data_limit - psutil.Process().memory_info().data, "ulimit -d"))
    return min(limits)


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    for controller, (mount, limit_name, counters) in _CGROUPS.items():
        for group in _cgroups(root, controller, mount):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((group / limit_name).read_text()) - _held_in(group, counters)


def _held_in(group: Path, counters: tuple[str, ...]) -> int:
    try:
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return sum(int(stat.get(name, 0)) for name in counters)
    except (OSError, ValueError):  # gVisor has a limit, but no counters
        return psutil.Process().memory_info().rss


def core_count(root: Path = Path("/")) -> int:
    """Those that this process may run on, or fewer under a container's quota."""
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for controller, names in _CPU_QUOTAS.items():
        for group in _cgroups(root, controller, controller):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)


def _cgroups(root: Path, controller: str, mount: str) -> Iterator[Path]:
    """This process's group and each above it. Docker, Kubernetes and Slurm set their limits."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                yield root / "sys/fs/cgroup" / mount / level.relative_to("/")


class SharedCore:
    """In this block, the caller and the threads that it waits for are on one core. For Linux.

    Threads that only take turns would each get a core that mostly sleeps, and waking it takes
    longer than a small step. docs/results.md has the gain. Between blocks the caller is free, so
    runs side by side still spread over the cores.
    """

    def __init__(self) -> None:
        self._current_core = ctypes.PyDLL(None).sched_getcpu
        self._threads: set[int] = set()
        self._core = -1
        self._allowed: list[set[int]] = []  # the caller's cores before each open block

    def adopt(self, make: Callable[[], MadeT]) -> MadeT:
        """Call `make`. From then on, the threads that it started follow the caller."""
        with self:
            before, made = _thread_ids(), make()
            for thread in _thread_ids() - before:
                with suppress(OSError):  # it has ended
                    if os.sched_getaffinity(thread) == {self._core}:  # inherited from the caller
                        self._threads.add(thread)
        return made

    def __enter__(self) -> None:
        self._allowed.append(os.sched_getaffinity(0))
        core = self._current_core()
        with suppress(OSError):  # a sandbox may forbid it, which only costs time
            os.sched_setaffinity(0, [core])
            if core != self._core:
                self._core = core
                self._threads &= _thread_ids()  # another process may get an ended thread's id
                for thread in self._threads:
                    os.sched_setaffinity(thread, [core])

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            os.sched_setaffinity(0, self._allowed.pop())


def _thread_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def free_disk(path: Path) -> int:
    """For a folder that need not exist yet."""
    path = path.resolve()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def keep_freed_memory() -> None:
    """Keep glibc from giving an update's temporary arrays back to the system after each call.

    Each page of them would fault, and be cleared, in every update. Call this before threads start.
    The user's own settings take precedence.
    """
    is_set = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if is_set or platform.libc_ver()[0] != "glibc" or free_memory()[0] < _LEAST_FREE:
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Older versions refuse so high a threshold, and take 32 MB at most.
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT) or mallopt(_M_MMAP_THRESHOLD, 32 * 2**20):
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)
        mallopt(_M_ARENA_MAX, 1)  # the other arenas hold no array over 64 MB
        mallopt(_M_TOP_PAD, 64 * 2**20)  # or those that are there already drop their empty heaps

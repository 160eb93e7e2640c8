"""How much memory and disk this process can still take."""

import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

# Where each version of cgroups is mounted, its limit, and the counters of what cannot be evicted.
_CGROUPS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_memory() -> tuple[int, str]:
    """The bytes, and what sets that limit."""
    limits = [(psutil.virtual_memory().available, "free RAM")]
    limits += [(room, "the container's limit") for room in room_in_cgroups()]
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if data_limit != resource.RLIM_INFINITY and psutil.LINUX:
        limits.append((data_limit - psutil.Process().memory_info().data, "ulimit -d"))
    return min(limits)


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """For this process's group and each above it. Docker, Kubernetes and Slurm set these."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_name, counters = _CGROUPS[controller]
        for level in (Path(group), *Path(group).parents):
            limit_file = root / "sys/fs/cgroup" / mount / level.relative_to("/") / limit_name
            if limit_file.exists() and (limit := limit_file.read_text().strip()) != "max":
                words = limit_file.with_name("memory.stat").read_text().split()
                stat = dict(zip(words[::2], words[1::2], strict=True))
                yield int(limit) - sum(int(stat.get(name, 0)) for name in counters)


def free_device_memory() -> int | None:
    """What JAX may still allocate on an accelerator; None on a CPU."""
    device = jax.devices()[0]
    stats = device.memory_stats() or {}
    if device.platform == "cpu" or "bytes_limit" not in stats:
        return None
    return stats["bytes_limit"] - stats["bytes_in_use"]


def free_disk(path: Path) -> int:
    """For a folder that need not exist yet."""
    path = path.resolve()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free

"""A 162x288 float screen with 2,000 actions, whose replay of 32,000 takes 6 GB (Linux).

python benchmarks/small_machine.py screen
python benchmarks/small_machine.py beyond-ram

The second limits a run's RAM, page cache included, with a cgroup (v1) below its own. It needs the
right to make one.
"""

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import print_machine, read_rows, start_dqn

FLAGS = (
    "--env-id synthetic_envs:Static-v0 --frame-stack 4 --dueling --buffer-size 32000 "
    "--learning-starts 32000 --log-interval 200 --eval-episodes 1 --keep-checkpoints 2"
)
RAM_LIMIT = 1_450_000_000


def train(run_dir: Path, flags: str, **options: Any) -> float:
    """Steps a second over the last 1,000 steps."""
    if status := start_dqn(run_dir, f"{FLAGS} {flags}", **options).wait():
        sys.exit(f"the run ended with status {status}")
    first, *_, last = read_rows(run_dir, "losses/td_loss")[-6:]
    print(f"replay: {last['replay/size']:,} transitions in {last['replay/bytes'] / 1e9:.2f} GB")
    return (last["global_step"] - first["global_step"]) / (last["wall_time"] - first["wall_time"])


def screen(run_dir: Path) -> None:
    train(run_dir, "--total-timesteps 32400")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"peak resident memory with the default network: {peak / 1e9:.2f} GB")


@contextmanager
def limited_group() -> Iterator[Path]:
    memberships = Path("/proc/self/cgroup").read_text().splitlines()
    own = next((line.split(":", 2)[2] for line in memberships if ":memory:" in line), None)
    if own is None:
        sys.exit("this machine has no memory controller of cgroups v1")
    group = Path(f"/sys/fs/cgroup/memory{own}/frugalrl-{os.getpid()}")
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(RAM_LIMIT))
        yield group
    finally:
        group.rmdir()


def beyond_ram(run_dir: Path) -> None:
    with limited_group() as group:
        limited = train(
            run_dir,
            "--preset laptop --total-timesteps 33400",
            preexec_fn=lambda: (group / "cgroup.procs").write_text(str(os.getpid())),
        )
        peak = int((group / "memory.max_usage_in_bytes").read_text())
    # A restart checks every file, which brings them all into the page cache.
    free = train(run_dir, "--preset laptop --total-timesteps 34800")
    print(f"in {peak / 1e9:.2f} GB of RAM: {limited:.1f} steps/s; with no limit: {free:.1f}")
    print(f"ratio: {limited / free:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["screen", "beyond-ram"])
    case = {"screen": screen, "beyond-ram": beyond_ram}[parser.parse_args().what]
    print_machine()
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may be in RAM
        case(Path(scratch))

"""What the replay costs in bytes, time and RAM (Linux).

python benchmarks/replay_cost.py sampling    # bytes and sampling time on ten games
python benchmarks/replay_cost.py training    # Pong's speed with compression and priorities
python benchmarks/replay_cost.py memory      # the peak of a Pong run that holds 1M transitions
python benchmarks/replay_cost.py screen      # the same with a large screen, whose replay takes 6 GB
python benchmarks/replay_cost.py beyond-ram  # the speed with that replay in a quarter of the RAM

The last limits a run's RAM, page cache included, with a cgroup (v1) below its own. It needs the
right to make one.
"""

import itertools
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from harness import PONG, make_parser, print_machine, read_rows, run_script

from frugalrl import Step, make_envs
from replay import Replay

# The replay alone

GAMES = (
    "Pong Breakout MontezumaRevenge Seaquest MsPacman SpaceInvaders Qbert Enduro Riverraid Zaxxon"
)
NUM_ENVS, RECORDED_STEPS, BATCH = 8, 16_000, 32


def record(game: str) -> list[Step]:
    rng = np.random.default_rng(0)
    with make_envs(f"{game}NoFrameskip-v4", NUM_ENVS, 0, episodic_life=True) as envs:
        actions = rng.integers(envs.num_actions, size=(RECORDED_STEPS // NUM_ENVS, NUM_ENVS))
        return [envs.step(row) for row in actions]


def filled(recording: list[Step], capacity: int) -> Replay:
    replay = Replay(capacity, (4, 84, 84), np.uint8, stacked=True, seed=0)
    for new in itertools.islice(itertools.cycle(recording), capacity // NUM_ENVS):
        replay.add(new.obs, new.actions, new.rewards, new.next_obs, new.terminated, new.truncated)
    return replay


def microseconds(replay: Replay, n_step: int, batches: int = 50) -> float:
    started = time.perf_counter()
    for _ in range(batches):
        replay.sample(BATCH, n_step=n_step)
    return (time.perf_counter() - started) / (batches * BATCH) * 1e6


def print_row(name: str, values: np.ndarray) -> None:
    size, small, large, five_step = values
    cells = f"{size:.0f} | {small:.1f} | {large:.1f} | {large / small:.2f}x | {five_step:.1f}"
    print(f"| {name} | {cells} |", flush=True)


def sampling() -> None:
    """A recording of random play is added over and over.

    Blocks are compressed one by one, so the repetition does not help them.
    """
    print("| Game | Bytes a transition | µs at 100,000 | µs at 1M | Ratio | µs at 1M, 5-step |")
    print("|---|---|---|---|---|---|")
    rows = []
    for game in GAMES.split():
        recording = record(game)
        small, large = filled(recording, 100_000), filled(recording, 1_000_000)
        cases = [(small, 1), (large, 1), (large, 5)]
        times = [[microseconds(*case) for case in cases] for _ in range(11)]  # in turns
        rows.append(np.array([large.nbytes / len(large), *np.median(times, axis=0)]))
        print_row(game, rows[-1])
    print_row("Mean", np.mean(rows, axis=0))


# In a run on Pong

ON, OFF = "--prioritized-replay", "--no-compress-replay"
RECIPES = {"laptop": "--preset laptop --total-timesteps 14e3", "defaults": "--total-timesteps 7e3"}


def dqn_speed(flags: str) -> float:
    """Steps a second while learning."""
    with tempfile.TemporaryDirectory() as folder:
        summary = run_script("dqn_atari", Path(folder), f"{flags} --eval-interval 0")
    return summary["steps_per_second"]


def training(pairs: int) -> None:
    for recipe, flags in RECIPES.items():
        ratios = []
        for pair in range(pairs):
            order = (ON, OFF) if pair % 2 else (OFF, ON)  # so that a drift favours neither
            common = f"--env-id {PONG} --learning-starts 2000 {flags}"
            speeds = {side: dqn_speed(f"{common} {side}") for side in order}
            ratios.append(speeds[ON] / speeds[OFF])
            print(f"{recipe}: on {speeds[ON]:.0f}, off {speeds[OFF]:.0f} steps/s", flush=True)
        print(f"{recipe}: on against off, median of the pairs: {statistics.median(ratios):.1%}")


def peak_bytes() -> int:
    """The most resident memory that a run has had so far."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def memory(run_dir: Path) -> None:
    """The defaults, with a warm-up that fills the replay; then learning, and an evaluation."""
    flags = f"--env-id {PONG} --learning-starts 1e6 --total-timesteps 1.01e6 --eval-interval 2e6"
    run_script("dqn_atari", run_dir, flags)
    last = read_rows(run_dir, "replay/bytes")[-1]
    print(f"replay: {last['replay/size']:,} transitions in {last['replay/bytes'] / 1e6:.0f} MB")
    print(f"peak resident memory of the process: {peak_bytes() / 1e6:.0f} MB")


# On a 162x288 screen of float noise, with 2,000 actions

SCREEN = (
    "--env-id synthetic_envs:Static-v0 --frame-stack 4 --dueling --buffer-size 32000 "
    "--learning-starts 32000 --log-interval 200 --eval-episodes 1 --keep-checkpoints 2 "
    "--batch-size 32 --train-frequency 8 --n-step 5 --no-double-q --target-network-frequency 1000"
)
RAM_LIMIT = 1_450_000_000


def screen_speed(run_dir: Path, flags: str, **options: Any) -> float:
    """Steps a second over the last 1,000 steps."""
    run_script("dqn_atari", run_dir, f"{SCREEN} {flags}", **options)
    first, *_, last = read_rows(run_dir, "losses/td_loss")[-6:]
    print(f"replay: {last['replay/size']:,} transitions in {last['replay/bytes'] / 1e9:.2f} GB")
    return (last["global_step"] - first["global_step"]) / (last["wall_time"] - first["wall_time"])


def screen(run_dir: Path) -> None:
    screen_speed(run_dir, "--total-timesteps 32400")
    print(f"peak resident memory with the default network: {peak_bytes() / 1e9:.2f} GB")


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
        limited = screen_speed(
            run_dir,
            "--preset laptop --total-timesteps 33400",
            preexec_fn=lambda: (group / "cgroup.procs").write_text(str(os.getpid())),
        )
        peak = int((group / "memory.max_usage_in_bytes").read_text())
    # A restart checks every file, which brings them all into the page cache.
    free = screen_speed(run_dir, "--preset laptop --total-timesteps 34800")
    print(f"in {peak / 1e9:.2f} GB of RAM: {limited:.1f} steps/s; with no limit: {free:.1f}")
    print(f"ratio: {limited / free:.0%}")


if __name__ == "__main__":
    one_run = {"memory": memory, "screen": screen, "beyond-ram": beyond_ram}
    parser = make_parser(__doc__)
    parser.add_argument("what", choices=["sampling", "training", *one_run])
    parser.add_argument("--pairs", type=int, default=5, help="of runs, for `training`")
    options = parser.parse_args()
    print_machine()
    if options.what == "sampling":
        sampling()
    elif options.what == "training":
        training(options.pairs)
    else:
        with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may be in RAM
            one_run[options.what](Path(scratch))

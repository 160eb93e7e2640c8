"""The replay's bytes and sampling time on ten games, with 100,000 and 1,000,000 transitions.

    python benchmarks/replay_sampling.py
    python benchmarks/replay_sampling.py readers  # the library's lz4 reader against replay.py's

Each game is played at random for 16,000 steps, and that recording is added over and over. Blocks
are compressed one by one, so the repetition does not help them.
"""

import argparse
import itertools
import time

import numpy as np
from harness import print_machine

from frugalrl import Step, make_envs
from replay import Replay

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


def wall_and_cpu_microseconds(replay: Replay, method: str, batches: int = 32) -> np.ndarray:
    started = np.array([time.perf_counter(), time.process_time()])
    for _ in range(batches // 8):
        if method == "prefetch":
            for future in [replay.prefetch(BATCH) for _ in range(8)]:
                future.result()
        else:
            for _ in range(8):
                replay.sample(BATCH)
    return ([time.perf_counter(), time.process_time()] - started) / (batches * BATCH) * 1e6


def compare_readers() -> None:
    print("| Game | Method | Library, µs | Library, CPU µs | Alone, µs | Alone, CPU µs |")
    print("|---|---|---|---|---|---|")
    for game in ("Pong", "MsPacman", "Enduro"):
        recording = record(game)
        with_library, alone = filled(recording, RECORDED_STEPS), filled(recording, RECORDED_STEPS)
        alone._frames[()].faster_reader = None  # type: ignore[attr-defined]
        for method in ("sample", "prefetch"):
            times = [
                [wall_and_cpu_microseconds(replay, method) for replay in (with_library, alone)]
                for _ in range(21)  # in turns
            ]
            cells = " | ".join(f"{value:.1f}" for value in np.median(times, axis=0).ravel())
            print(f"| {game} | `{method}` | {cells} |", flush=True)


def compare_sizes() -> None:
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["sizes", "readers"], default="sizes")
    what = parser.parse_args().what
    print_machine()
    if what == "readers":
        compare_readers()
    else:
        compare_sizes()

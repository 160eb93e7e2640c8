"""Eight copies of a simulator that sleeps 5 ms a step, in one process and in eight.

    python benchmarks/slow_simulator.py

The environments alone, with random actions. The digests of their transitions must be the same.
"""

import hashlib
import statistics
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
from harness import print_machine

from frugalrl import make_envs

NUM_ENVS, STEPS, TURNS, SLEEP_SECONDS = 8, 100, 3, 0.005


class Slow(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(SLEEP_SECONDS)
        return self.env.step(action)


def measure(processes: int) -> tuple[float, float, str]:
    """The seconds to start, the steps a second, and the digest."""
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    before = time.perf_counter()
    with make_envs("__main__:Slow", NUM_ENVS, 0, processes=processes) as envs:
        started = time.perf_counter()
        steps = [envs.step(envs.random_actions(rng)) for _ in range(STEPS)]
        seconds = time.perf_counter() - started
    for step in steps:
        digest.update(b"".join(column.tobytes() for column in step[:6]))
    return started - before, NUM_ENVS * STEPS / seconds, digest.hexdigest()[:12]


def main() -> None:
    print_machine()
    counts = (1, NUM_ENVS)
    turns = [[measure(processes) for processes in counts] for _ in range(TURNS)]
    print("| Processes | Seconds to start | Steps a second | Digest |\n|---|---|---|---|")
    speeds, all_digests = [], set[str]()
    for processes, results in zip(counts, zip(*turns, strict=True), strict=True):
        starts, rates, digests = zip(*results, strict=True)
        speeds.append(statistics.median(rates))
        all_digests |= set(digests)
        print(
            f"| {processes} | {statistics.median(starts):.1f} | {speeds[-1]:,.0f} | {digests[0]} |"
        )
    print(f"\n{speeds[1] / speeds[0]:.1f} times as fast")
    if len(all_digests) > 1:
        sys.exit("the digests differ")


if __name__ == "__main__":
    main()

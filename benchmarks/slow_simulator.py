"""DQN on eight copies of a simulator that sleeps 5 ms a step, in one process and in eight.

python benchmarks/slow_simulator.py
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import print_machine, run_script

FLAGS = (
    "--env-id synthetic_envs:Slow --num-envs 8 --total-timesteps 2400 --learning-starts 400 "
    "--eval-interval 0"
)
COUNTS, TURNS = (1, 8), 3


def train(processes: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return run_script("dqn_atari", Path(folder), f"{FLAGS} --env-processes {processes}")


def main() -> None:
    print_machine()
    turns = [{count: train(count) for count in COUNTS} for _ in range(TURNS)]
    print("| Processes | Steps a second | State digest |\n|---|---|---|")
    speeds = []
    for count in COUNTS:
        speeds.append(statistics.median(turn[count]["steps_per_second"] for turn in turns))
        print(f"| {count} | {speeds[-1]:,.0f} | {turns[0][count]['state_digest'][:12]} |")
    print(f"\n{speeds[1] / speeds[0]:.1f} times as fast")
    if len({summary["state_digest"] for turn in turns for summary in turn.values()}) > 1:
        sys.exit("the digests differ")


if __name__ == "__main__":
    main()

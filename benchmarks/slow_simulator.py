"""PPO and DQN on eight copies of a simulator that sleeps 5 ms a step, in one process and in eight.

python benchmarks/slow_simulator.py
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from harness import print_machine, run_script

FLAGS = "--env-id synthetic_envs:Slow --num-envs 8 --eval-interval 0"
SCRIPTS = {"ppo": "", "dqn_atari": "--learning-starts 256"}
STEPS, COUNTS, TURNS = 1_536, (1, 8), 2


def train(script: str, processes: int) -> dict[str, Any]:
    flags = f"{FLAGS} {SCRIPTS[script]} --total-timesteps {STEPS} --env-processes {processes}"
    with tempfile.TemporaryDirectory() as folder:
        return run_script(script, Path(folder), flags)


def main() -> None:
    print_machine()
    print("| Script | Steps a second, 1 process | 8 processes | Ratio | Ratio in stepping alone |")
    print("|---" * 5 + "|")
    for script in SCRIPTS:
        turns = [{count: train(script, count) for count in COUNTS} for _ in range(TURNS)]
        if len({summary["state_digest"] for turn in turns for summary in turn.values()}) > 1:
            sys.exit(f"the states of {script} differ")
        speeds = [median(turn[n]["steps_per_second"] for turn in turns) for n in COUNTS]
        stepping = [median(turn[n]["seconds"]["environments"] for turn in turns) for n in COUNTS]
        ratios = f"{speeds[1] / speeds[0]:.1f} | {stepping[0] / stepping[1]:.1f}"
        print(f"| {script} | {speeds[0]:,.0f} | {speeds[1]:,.0f} | {ratios} |", flush=True)
    print("The runs of each script ended with the same state.")


if __name__ == "__main__":
    main()

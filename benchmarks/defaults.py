"""What each script learns with no flag but the task and the steps, beside RL Zoo's tuned scores.

python benchmarks/defaults.py
python benchmarks/defaults.py --scripts ppo dqn_atari --tasks CartPole-v1
python benchmarks/defaults.py --held-out --seeds 1

A score is the mean of 50 episodes of the last model. The defaults were chosen with seeds from 11
up, and never on the held-out tasks. A run that is stopped goes on when the command is repeated,
unless the code has changed.
"""

import statistics
from pathlib import Path
from typing import NamedTuple

from harness import folder_of_this_code, make_parser, print_machine, read_rows, run_script


class Case(NamedTuple):
    script: str
    task: str
    steps: int
    goal: float | None = None
    zoo: float | None = None  # from benchmark.md of DLR-RM/rl-baselines3-zoo, at 22e3ff2
    flags: str = ""
    metric: str = "eval/episodic_return"


CASES = [
    Case("ppo", "CartPole-v1", 100_000, goal=475, zoo=500),
    Case("ppo", "Acrobot-v1", 200_000, goal=-90, zoo=-74),
    Case("ppo", "MountainCar-v0", 500_000, goal=-115, zoo=-110),
    Case("ppo", "LunarLander-v3", 500_000, goal=240, zoo=242),
    Case("ppo", "MiniGrid-DoorKey-5x5-v0", 200_000, goal=0.95, zoo=0.96),
    Case("dqn_atari", "CartPole-v1", 100_000, goal=475, zoo=500),
    Case("dqn_atari", "MountainCar-v0", 200_000, goal=-120, zoo=-101),
    Case("dqn_atari", "LunarLander-v3", 200_000, goal=220, zoo=154),
    Case("ppo_continuous", "Pendulum-v1", 200_000, goal=-190, zoo=-172),
    Case("ppo_continuous", "MountainCarContinuous-v0", 200_000, goal=88, zoo=88),
    Case("ppo_continuous", "LunarLanderContinuous-v3", 1_000_000, goal=250, zoo=271),
    Case("ppo_continuous", "BipedalWalker-v3", 3_000_000, goal=280, zoo=288),
    Case("sac", "Pendulum-v1", 15_000, goal=-180, zoo=-157),
    Case("sac", "MountainCarContinuous-v0", 50_000, goal=90, zoo=95),
    Case("sac", "FetchReach-v4", 20_000, goal=0.95, flags="--her", metric="eval/success"),
    Case("td3", "Pendulum-v1", 15_000, goal=-180, zoo=-152),
    Case("td3", "MountainCarContinuous-v0", 50_000, goal=90, zoo=93),
    Case("td3", "FetchReach-v4", 20_000, goal=0.95, flags="--her", metric="eval/success"),
]
HELD_OUT = [
    Case("ppo", "Taxi-v3", 500_000),
    Case("dqn_atari", "FrozenLake8x8-v1", 200_000),
    Case("ppo_continuous", "InvertedDoublePendulum-v4", 500_000),
]
EVALUATION = "--eval-episodes 50 --eval-interval 1e12"  # one, at the end


def score_of(case: Case, seed: int, out: Path) -> float:
    run_dir = out / f"{case.script}-{case.task}-{seed}"
    flags = f"--env-id {case.task} --total-timesteps {case.steps} --seed {seed} {case.flags}"
    run_script(case.script, run_dir, f"{flags} {EVALUATION}")
    return read_rows(run_dir, case.metric)[-1][case.metric]


def print_row(*cells: object) -> None:
    texts = [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--scripts", nargs="+", choices=sorted({case.script for case in CASES}))
    parser.add_argument("--tasks", nargs="+", choices=sorted({x.task for x in CASES + HELD_OUT}))
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/defaults"))
    options = parser.parse_args()
    out = folder_of_this_code(options.out)
    print_machine()
    seeds = [f"Seed {seed}" for seed in options.seeds]
    header = ["Script", "Task", "Steps", *seeds, "Median", "Goal", "Met", "RL Zoo"]
    print_row(*header)
    print_row(*["---"] * len(header))
    for case in HELD_OUT if options.held_out else CASES:
        if case.script not in (options.scripts or [case.script]):
            continue
        if case.task not in (options.tasks or [case.task]):
            continue
        scores = [score_of(case, seed, out) for seed in options.seeds]
        median = statistics.median(scores)
        verdict = "" if case.goal is None else "yes" if median >= case.goal else "no"
        named = [f"`{case.script}.py`", case.task, f"{case.steps:,}"]
        print_row(*named, *scores, median, case.goal or "", verdict, case.zoo or "")

"""The mean of the last training episodes of a task, seed by seed.

    python benchmarks/scores.py minigrid fetch-her fetch --seeds 1 2 3

A run that is stopped goes on when the command is repeated.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

from harness import PONG, print_machine, read_rows, run_script


class Case(NamedTuple):
    script: str
    flags: str
    metric: str = "charts/episodic_return"
    episodes: int = 100


FETCH = (
    "--env-id FetchReach-v4 --total-timesteps 30000 --gamma 0.95 --learning-starts 1000 "
    "--hidden-sizes 128 128 --batch-size 128"
)
HIDDEN = "--env-id synthetic_envs:CartPoleWithoutVelocities --total-timesteps 300000"
LANDER = (
    "--env-id LunarLander-v3 --total-timesteps 1e6 --gamma 0.999 --gae-lambda 0.98 "
    "--num-steps 256 --num-minibatches 32"
)
CASES = {
    "minigrid": Case("dqn_atari", "--env-id MiniGrid-Empty-8x8-v0 --total-timesteps 200000"),
    "fetch-her": Case("sac", f"{FETCH} --her", "charts/success"),
    "fetch": Case("sac", FETCH, "charts/success"),
    "ppo-cartpole": Case("ppo", ""),
    "ppo-acrobot": Case("ppo", "--env-id Acrobot-v1"),
    "ppo-lander": Case("ppo", LANDER),
    "ppo-hidden": Case("ppo", f"{HIDDEN} --recurrent"),
    "ppo-hidden-no-memory": Case("ppo", HIDDEN),
    "ppo-doorkey": Case("ppo", "--env-id MiniGrid-DoorKey-5x5-v0 --total-timesteps 200000"),
    "ppo-memory": Case("ppo", "--env-id MiniGrid-MemoryS7-v0 --recurrent --total-timesteps 2e6"),
    "ppo-pong": Case(
        "ppo",
        f"--env-id {PONG} --preset laptop --total-timesteps 450000 --eval-interval 0",
        episodes=20,
    ),
}


def measure(name: str, seed: int, out: Path) -> float:
    case, run_dir = CASES[name], out / f"{name}-{seed}"
    summary = run_script(case.script, run_dir, f"{case.flags} --seed {seed}")
    rows = read_rows(run_dir, case.metric)[-case.episodes :]
    score = statistics.fmean(row[case.metric] for row in rows)
    cells = [name, seed, f"{summary['global_step']:,}", f"{score:.3f}"]
    print(
        "|", " | ".join(map(str, cells)), f"| {sum(summary['seconds'].values()):.0f} |", flush=True
    )
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=CASES, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    print_machine()
    print("| Case | Seed | Steps | Score | Seconds |\n|---|---|---|---|---|")
    for name in options.cases:
        scores = [measure(name, seed, options.out) for seed in options.seeds]
        print(f"| {name} | Mean | | {statistics.fmean(scores):.3f} | |", flush=True)

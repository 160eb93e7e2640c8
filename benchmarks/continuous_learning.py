"""Scores of the continuous-control scripts with their defaults. A repeated command resumes.

python benchmarks/continuous_learning.py ppo --seeds 1 2 3
python benchmarks/continuous_learning.py pendulum --seeds 1 2 3
python benchmarks/continuous_learning.py ddpg-cheetah
python benchmarks/continuous_learning.py early-cheetah
python benchmarks/continuous_learning.py sbeed --seeds 1 2 3
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from harness import print_machine, read_rows, start_script

CHEETAH = "--env-id HalfCheetah-v4"
RETURN = "charts/episodic_return"


class Case(NamedTuple):
    name: str
    script: str
    flags: str
    episodes: int  # the score is the mean of this many last training episodes; 0 for the evaluation


CASES = {
    "ppo": [
        Case(f"ppo-{task}", "ppo_continuous", f"--env-id {task}-v4", 100)
        for task in ("HalfCheetah", "Hopper", "Walker2d")
    ],
    "pendulum": [
        Case(
            f"{script}-Pendulum",
            script,
            "--env-id Pendulum-v1 --env-backend envpool --total-timesteps 2e4 --eval-episodes 100",
            0,
        )
        for script in ("ddpg", "td3", "sac")
    ],
    "ddpg-cheetah": [Case("ddpg-HalfCheetah", "ddpg", CHEETAH, 20)],
    "early-cheetah": [
        Case(f"{script}-HalfCheetah", script, f"{CHEETAH} --total-timesteps 15e4", 20)
        for script in ("td3", "sac")
    ],
    "sbeed": [
        Case(
            f"sbeed-{task}",
            "sbeed",
            f"--env-id {task}-{version} --env-backend envpool --eval-episodes 100",
            0,
        )
        for task, version in (("Pendulum", "v1"), ("InvertedPendulum", "v4"))
    ],
}


def measure(case: Case, seed: int, run_dir: Path, flags: str, goal: float | None) -> float:
    def score() -> tuple[int, float]:
        name = RETURN if case.episodes else "eval/episodic_return"
        rows = read_rows(run_dir, name)[-(case.episodes or 1) :]
        return (
            (rows[-1]["global_step"], statistics.fmean(r[name] for r in rows)) if rows else (0, 0)
        )

    started = time.monotonic()
    with start_script(case.script, run_dir, f"{case.flags} --seed {seed} {flags}") as process:
        while goal is not None and process.poll() is None:
            time.sleep(5)
            if score()[1] >= goal:
                process.terminate()
    seconds = time.monotonic() - started
    if process.returncode not in (0, 143):
        sys.exit(f"the run in {run_dir} failed")
    step, mean = score()
    print(
        f"{case.name} seed {seed}: {mean:,.0f} at step {step:,} after {seconds:.0f} s", flush=True
    )
    return mean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument(
        "--flags", default="", help='for the script, as in --flags="--no-layer-norm"'
    )
    parser.add_argument("--goal", type=float, help="stop a run once it has this score")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    print_machine()
    for case in [case for case in CASES[options.cases] if options.only in case.name]:
        scores = [
            measure(case, seed, options.out / f"{case.name}-{seed}", options.flags, options.goal)
            for seed in options.seeds
        ]
        print(f"{case.name}: mean {statistics.fmean(scores):,.0f}", flush=True)

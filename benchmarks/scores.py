"""When the mean of a task's last training episodes reaches a goal, and where it ends, seed by seed.

python benchmarks/scores.py minigrid ppo-hidden --seeds 1 2 3
python benchmarks/scores.py ppo-pong --stop-at-goal

A run that is stopped goes on when the command is repeated, unless the code has changed.
"""

import statistics
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness import (
    PONG,
    RETURN,
    folder_of_this_code,
    make_parser,
    print_machine,
    read_rows,
    read_summary,
    start_script,
)


class Case(NamedTuple):
    script: str
    flags: str
    goal: float
    episodes: int = 100


# Each case keeps the settings that it was measured with. defaults.py measures the defaults.
RAW = "--no-normalize-obs --no-normalize-rewards"
GRID = (
    f"--env-id MiniGrid-Empty-8x8-v0 --total-timesteps 2e5 {RAW} --learning-rate 2.5e-4 "
    "--anneal-steps 0 --gamma 0.99 --n-step 5 --loss huber --no-double-q --max-grad-norm 10 "
    "--batch-size 32 --train-frequency 8 --buffer-size 1e6 --target-network-frequency 1000 "
    "--learning-starts 8000 --exploration-steps 40000 --end-e 0.005 --max-hold 1"
)
SHORT_ROLLOUTS = (
    "--num-steps 32 --num-minibatches 4 --update-epochs 4 --gamma 0.99 --ent-coef 0.01 "
    "--learning-rate 1e-3 --no-normalize-obs --reward-clip 10"
)
HIDDEN = f"--env-id synthetic_envs:CartPoleWithoutVelocities --total-timesteps 3e5 {SHORT_ROLLOUTS}"
MEMORY = f"--env-id MiniGrid-MemoryS7-v0 --recurrent --total-timesteps 2e6 {SHORT_ROLLOUTS}"
LAPTOP = "--preset laptop --eval-interval 0"
BREAKOUT = f"--env-id BreakoutNoFrameskip-v4 {LAPTOP} --total-timesteps 1e6"
CAR = (
    "--env-id CarRacing-v3 --frame-size 48 48 --num-envs 8 --batch-size 1024 --minibatch-size 128 "
    "--update-epochs 4 --no-recompute-advantages --no-scale-actions --norm-adv "
    "--learning-rate 2e-4 --final-lr-fraction 0.3333333333333333 --gamma 0.99 --ent-coef 0 "
    "--critic-activation tanh --reward-clip 10 --eval-interval 0"
)
CHEETAH = f"--env-id HalfCheetah-v4 --total-timesteps 1e6 {RAW} --learning-starts 1e4 --max-hold 1"
MAZE = (
    f"--env-id synthetic_envs:KeyDoor-v0 --total-timesteps 2e5 --eval-interval 0 {RAW} "
    "--learning-rate 7e-4 --num-workers 4 --num-envs 8 --num-steps 5 --gamma 0.99 --ent-coef 0.01"
)
A3C_PONG = f"--env-id {PONG} --bonus-beta 0 --total-timesteps 2e6 --eval-interval 0"
CASES = {
    "dqn-pong": Case("dqn_atari", f"--env-id {PONG}", 18, episodes=20),
    "dqn-laptop": Case("dqn_atari", f"--env-id {PONG} {LAPTOP}", 18, episodes=20),
    "minigrid": Case("dqn_atari", GRID, 0.9),
    "ppo-hidden": Case("ppo", f"{HIDDEN} --recurrent", 450),
    "ppo-hidden-no-memory": Case("ppo", HIDDEN, 450),
    "ppo-memory": Case("ppo", MEMORY, 0.8),
    "ppo-pong": Case("ppo", f"--env-id {PONG} {LAPTOP} --total-timesteps 450000", 18, episodes=20),
    "ppo-breakout": Case("ppo", BREAKOUT, 30, episodes=20),
    "ppo-car": Case("ppo_continuous", CAR, 400),
    "ddpg-cheetah": Case("ddpg", CHEETAH, 8_600, episodes=20),
    "a3c-pong": Case("a3c_pseudocount", A3C_PONG, 0, episodes=20),
    "maze-plain": Case("a3c_pseudocount", f"{MAZE} --bonus-beta 0 --history-length 0", 0.9),
    "maze-bonus": Case("a3c_pseudocount", f"{MAZE} --bonus-beta 0.1 --history-length 0", 0.9),
    "maze-highscore": Case("a3c_pseudocount", f"{MAZE} --bonus-beta 0.1 --history-length 30", 0.9),
}


def running_means(case: Case, run_dir: Path) -> list[tuple[int, float]]:
    """The step and the mean after each episode, once there are enough of them."""
    rows = read_rows(run_dir, RETURN)
    values = [row[RETURN] for row in rows]
    return [
        (rows[end - 1]["global_step"], statistics.fmean(values[end - case.episodes : end]))
        for end in range(case.episodes, len(rows) + 1)
    ]


def step_at_goal(case: Case, run_dir: Path) -> int | None:
    return next((step for step, mean in running_means(case, run_dir) if mean >= case.goal), None)


def train(case: Case, seed: int, run_dir: Path, stop_at_goal: bool) -> None:
    with start_script(case.script, run_dir, f"{case.flags} --seed {seed}") as process:
        while stop_at_goal and process.poll() is None and not step_at_goal(case, run_dir):
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
        if stop_at_goal:
            process.terminate()
    if process.returncode not in (0, 143):
        sys.exit(f"{case.script}.py {case.flags} failed")


def measure(name: str, seed: int, out: Path, stop_at_goal: bool) -> float:
    case, run_dir = CASES[name], out / f"{name}-{seed}"
    if not (stop_at_goal and step_at_goal(case, run_dir) and (run_dir / "summary.json").exists()):
        train(case, seed, run_dir, stop_at_goal)
    summary, reached = read_summary(run_dir), step_at_goal(case, run_dir)
    _, score = running_means(case, run_dir)[-1]
    print(
        f"| {name} | {seed} | {f'{reached:,}' if reached else 'never'} "
        f"| {summary['global_step']:,} | {score:.3f} | {sum(summary['seconds'].values()):.0f} |",
        flush=True,
    )
    return score


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("cases", choices=CASES, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--stop-at-goal", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    out = folder_of_this_code(options.out)
    print_machine()
    print("| Case | Seed | Steps to the goal | Steps | Score | Seconds |")
    print("|---|---|---|---|---|---|")
    for name in options.cases:
        scores = [measure(name, seed, out, options.stop_at_goal) for seed in options.seeds]
        print(f"| {name} | Mean | | | {statistics.fmean(scores):.3f} | |", flush=True)

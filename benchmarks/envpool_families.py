"""One task of each of envpool's families: train a little, stop, resume, and evaluate.

python benchmarks/envpool_families.py [FAMILY ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, print_machine, read_rows, read_summary

TASKS = {
    "atari": ("dqn_atari", "PongNoFrameskip-v4"),
    "box2d": ("dqn_atari", "LunarLander-v3"),
    "classic_control": ("dqn_atari", "CartPole-v1"),
    "gfootball": ("dqn_atari", "gfootball/academy_empty_goal-v1"),
    "highway": ("dqn_atari", "HighwayFast-v0"),
    "jumanji": ("dqn_atari", "Snake-v1"),
    "minigrid": ("dqn_atari", "MiniGrid-Empty-8x8-v0"),
    "mujoco.dmc": ("sac", "CheetahRun-v1"),
    "mujoco.gym": ("td3", "HalfCheetah-v4"),
    "mujoco.metaworld": ("sac", "MetaWorld/Reach-v3"),
    "mujoco.myosuite": ("sac", "myoFingerPoseRandom-v0"),
    "mujoco.playground": ("sac", "PandaPickCube-v1"),
    "mujoco.robotics": ("td3", "FetchReach-v4 --her"),
    "pgx": ("dqn_atari", "Play2048-v1"),
    "procgen": ("dqn_atari", "CoinrunEasy-v0"),
    "toy_text": ("dqn_atari", "Taxi-v3 --env-backend envpool"),
    "vizdoom": ("dqn_atari", "D1Basic-v1"),
}
BRIEF = "--num-envs 2 --learning-starts 64 --batch-size 16 --max-episode-steps 20 --eval-episodes 2"


def run(script: str, flags: str, folder: str) -> str:
    """Returns the last line that it printed."""
    command = [sys.executable, str(ROOT / f"{script}.py"), *flags.split()]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return ended.stdout.splitlines()[-1]


def try_task(script: str, task: str) -> str:
    with tempfile.TemporaryDirectory() as folder:  # ViZDoom writes to the working folder
        run(script, f"--env-id {task} {BRIEF} --total-timesteps 128 --run-dir run", folder)
        run(script, "--total-timesteps 192 --run-dir run", folder)
        result = json.loads(run(script, "--evaluate run --eval-episodes 2", folder))
        run_dir = Path(folder, "run")
        restarts = len(read_rows(run_dir, "charts/restarts"))
        return f"{read_summary(run_dir)['updates']} | {restarts} | {result['mean']:.2f}"


if __name__ == "__main__":
    print_machine()
    print("| Family | Task | Script | Updates | Resumes | Evaluation |\n" + "|---" * 6 + "|")
    has_failed = False
    for family in sys.argv[1:] or TASKS:
        script, task = TASKS[family]
        try:
            outcome = try_task(script, task)
        except subprocess.CalledProcessError as error:
            outcome, has_failed = f"failed: {error.stderr.strip()[-400:]}", True
        print(f"| {family} | {task} | {script} | {outcome} |", flush=True)
    sys.exit(has_failed)

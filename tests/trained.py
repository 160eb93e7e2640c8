"""Short runs of every script, and Gymnasium's own environments to use them in."""

import functools
import importlib.util
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import user_envs
from helpers import checkpoints, train
from watching import watched

import a3c_pseudocount as a3c
import ddpg
import dqn_atari as dqn
import frugalrl
import ppo
import ppo_continuous
import rainbow_atari as rainbow
import sac
import sbeed
import td3
import td7
from frugalrl import serialize

PICTURES = "--conv-channels 4 --conv-kernels 4 --conv-strides 4 --hidden-sizes 16"
OFF_POLICY = "--hidden-sizes 16 --num-envs 8 --batch-size 8 --learning-starts 64"
SMALL = {
    dqn: (
        f"{PICTURES} --mlp-sizes 16 --learning-starts 64 --end-e 0.3 --batch-size 32 "
        "--train-frequency 8"
    ),
    ppo: (
        f"{PICTURES} --mlp-sizes 16 --num-envs 4 --num-steps 16 --num-minibatches 4 "
        "--update-epochs 1"
    ),
    a3c: f"{PICTURES} --bonus-beta 0 --num-workers 1",
    ppo_continuous: "--hidden-sizes 16 --num-envs 8 --batch-size 64 --update-epochs 1",
    sbeed: f"{OFF_POLICY} --n-step 2 --updates-per-step 0.25",
    rainbow: (
        "--conv-channels 2 --hidden-size 8 --num-quantiles 2 --num-envs 8 --batch-size 8 "
        "--learning-starts 64 --train-frequency 8 --eval-e 0.3"
    ),
    td7: "--width 8 --num-envs 8 --batch-size 8 --learning-starts 64 --no-keep-policy",
    **dict.fromkeys([ddpg, td3, sac], OFF_POLICY),
}
FEW_UPDATES = "--updates-per-step 0.25 --updates-per-call 2"
PRIORITIZED = f"{FEW_UPDATES} --prioritized-replay"
# A script, an environment of user_envs.py, and flags.
CASES = {
    "dqn": (
        dqn,
        "MaskedPicture",
        "--frame-size 16 --frame-stack 3 --prioritized-replay --target-network-frequency 40 "
        "--dim-still-pixels",
    ),
    "ppo": (ppo, "Mixed", "--recurrent --memory-size 8 --num-steps 8 --num-minibatches 1"),
    "a3c": (a3c, "Mixed", "--history-length 0"),
    "ppo_continuous": (ppo_continuous, "LopsidedPicture", ""),
    "ddpg": (ddpg, "LopsidedPicture", PRIORITIZED),
    "td3": (td3, "LopsidedPicture", PRIORITIZED),
    "sac": (sac, "LopsidedPicture", PRIORITIZED),
    "sbeed": (sbeed, "MaskedPicture", FEW_UPDATES),
    "rainbow": (rainbow, "MaskedPicture", "--target-network-frequency 40"),
    "td7": (td7, "Lopsided", f"{FEW_UPDATES} --target-network-frequency 10"),
}
SCHEDULE = (
    "--num-envs 8 --total-timesteps 480 --eval-interval 200 --eval-episodes 2 --log-interval 40"
)
WARM, COUNTED = 240, 360  # the steps between which transfers are counted; no evaluation is there


def short_run(script, env, flags="", run_dir="run"):
    flags = f"--env-id {env} {SMALL[script]} --total-timesteps 128 --eval-episodes 0 {flags}"
    return train(flags, run_dir, script)


def train_case(case, more="", run_dir="run"):
    script, env, flags = CASES[case]
    return short_run(script, f"user_envs:{env}", f"{flags} {SCHEDULE} {more}", run_dir)


@functools.cache
def first_run(case):
    """What was seen of the one run that a process makes of each case, and its folder."""
    folder = tempfile.TemporaryDirectory()
    with watched(WARM, COUNTED) as seen:
        train_case(case, run_dir=Path(folder.name) / "run")
    return seen, folder


def run_of(case):
    """A copy of that run."""
    _, folder = first_run(case)
    return Path(shutil.copytree(Path(folder.name) / "run", "run"))


def env_of(case):
    return gym.wrappers.OrderEnforcing(getattr(user_envs, CASES[case][1])())


def masks_of(*infos):
    return [info["action_mask"] for info in infos] if "action_mask" in infos[0] else None


def play(agent, env, steps, seed=0, **options):
    obs, info = env.reset(seed=seed)
    actions = []
    agent.reset()
    for _ in range(steps):
        actions += [*agent.act([obs], masks_of(info), **options)]
        assert actions[-1] in env.action_space
        obs, _, terminated, truncated, info = env.step(actions[-1])
        if terminated or truncated:
            obs, info = env.reset()
            agent.reset()
    return np.array(actions)


def saved_state(run):
    return serialize.read_arrays(checkpoints(run)[0].path / "state.npz")


def run_main(script, flags):
    """As the command of an imported script would. Unlike `run_script`, it keeps its traces."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script.__file__, *shlex.split(flags)])
        frugalrl.main(script.Args, script.PRESETS, script.train, algorithm=script.ALGORITHM)


def imported(path):
    """A copy of a script as a module, which several runs can use with one compilation."""
    spec = importlib.util.spec_from_file_location("edited_copy", Path(path).resolve())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

"""Short runs of every script, and Gymnasium's own environments to use them in."""

import gymnasium as gym
import pytest
import user_envs
from helpers import train

import a3c_pseudocount as a3c
import ddpg
import dqn_atari as dqn
import ppo
import ppo_continuous
import rainbow_atari as rainbow
import sac
import sbeed
import td3
import td7

PICTURES = "--conv-channels 4 --conv-kernels 4 --conv-strides 4 --hidden-sizes 16"
OFF_POLICY = "--hidden-sizes 16 --num-envs 8 --batch-size 8 --learning-starts 64"
SMALL = {
    dqn: f"{PICTURES} --mlp-sizes 16 --learning-starts 64 --end-e 0.3",
    ppo: f"{PICTURES} --mlp-sizes 16 --num-envs 4 --num-steps 16 --update-epochs 1",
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
# A script, an environment of user_envs.py, and flags.
CASES = {
    "dqn": (dqn, "MaskedPicture", "--frame-size 16 --frame-stack 3"),
    "ppo": (ppo, "Mixed", "--recurrent --memory-size 8"),
    "a3c": (a3c, "Mixed", ""),
    "ppo_continuous": (ppo_continuous, "AimAtPicture", ""),
    "ddpg": (ddpg, "Lopsided", ""),
    "td3": (td3, "Lopsided", "--no-structured-obs"),
    "sac": (sac, "Lopsided", ""),
    "sbeed": (sbeed, "Masked", ""),
    "rainbow": (rainbow, "MaskedPicture", ""),
    "td7": (td7, "Lopsided", ""),
}
each_case = pytest.mark.parametrize("case", CASES)


def short_run(script, env, flags="", run_dir="run"):
    flags = f"--env-id {env} {SMALL[script]} --total-timesteps 128 --eval-episodes 0 {flags}"
    return train(flags, run_dir, script)


def run_of(case):
    script, env, flags = CASES[case]
    return short_run(script, f"user_envs:{env}", flags)


def env_of(case):
    return gym.wrappers.OrderEnforcing(getattr(user_envs, CASES[case][1])())


def masks_of(*infos):
    return [info["action_mask"] for info in infos] if "action_mask" in infos[0] else None

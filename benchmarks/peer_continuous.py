"""Prints a peer's steps a second on HalfCheetah. continuous_against_peers.py runs this."""

import importlib
import sys
import time
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

if __name__ == "__main__":
    library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[sys.argv[1]])
    algorithm = sys.argv[2]
    num_envs, warm_up, timed_steps = map(int, sys.argv[3:6])
    envs: Any = make_vec_env("HalfCheetah-v4", num_envs, seed=1)
    settings: dict[str, Any]
    if algorithm == "PPO":
        envs = VecNormalize(envs)
        settings = dict(n_steps=2048 // num_envs, batch_size=64, n_epochs=10)  # 64x64 networks
    else:
        settings = dict(
            learning_starts=warm_up // 2, batch_size=256, train_freq=1, gradient_steps=1
        )
        settings["policy_kwargs"] = {"net_arch": [256, 256]}
        if algorithm != "SAC":
            settings["action_noise"] = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
    model = getattr(library, algorithm)("MlpPolicy", envs, seed=1, **settings)
    model.learn(warm_up)  # compiles too
    started, first_step = time.perf_counter(), model.num_timesteps
    model.learn(timed_steps, reset_num_timesteps=False)
    print((model.num_timesteps - first_step) / (time.perf_counter() - started))

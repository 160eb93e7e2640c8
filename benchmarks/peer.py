"""Times Stable-Baselines3, its sb3-contrib, and SBX. For speed.py.

For each line such as `sbx PPO 64 1.5`, with the environments and the seconds, it trains that long
and prints the steps a second.
"""

import functools
import importlib
import sys
import time
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

WARM_UP = 200


def make_pong(num_envs: int) -> Any:
    importlib.import_module("ale_py")  # registers the games
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4", num_envs, seed=1), 4)


def make_discrete_ppo(library: Any, task: str, num_envs: int) -> Any:
    shared = dict(n_epochs=4, ent_coef=0.01, seed=1)
    if task == "pong":
        return library.PPO("CnnPolicy", make_pong(num_envs), n_steps=128, batch_size=256, **shared)
    envs = VecNormalize(make_vec_env("CartPole-v1", num_envs, seed=1), norm_obs=False)
    shared |= dict(n_steps=32, batch_size=128, learning_rate=1e-3)  # 64x64 networks
    if task == "recurrent":
        memory = {"lstm_hidden_size": 64}
        return library.RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=memory, **shared)
    return library.PPO("MlpPolicy", envs, **shared)


def make_model(library: Any, algorithm: str, num_envs: int) -> Any:
    if algorithm.startswith("PPO-"):
        return make_discrete_ppo(library, algorithm.removeprefix("PPO-"), num_envs)
    if algorithm == "DQN":
        return library.DQN(
            "CnnPolicy",
            make_pong(num_envs),
            learning_rate=1e-4,
            buffer_size=20_000,
            learning_starts=WARM_UP,
            batch_size=32,
            train_freq=4,
            target_update_interval=1_000,
            exploration_initial_eps=0.01,
            exploration_final_eps=0.01,
            seed=1,
        )
    envs: Any = make_vec_env("HalfCheetah-v4", num_envs, seed=1)
    settings: dict[str, Any]
    if algorithm == "PPO":
        envs = VecNormalize(envs)
        settings = dict(n_steps=2048 // num_envs, batch_size=64, n_epochs=10)  # 64x64 networks
    else:
        settings = dict(learning_starts=WARM_UP, batch_size=256, train_freq=1, gradient_steps=1)
        settings["policy_kwargs"] = {"net_arch": [256, 256]}
        if algorithm != "SAC":
            settings["action_noise"] = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
    return getattr(library, algorithm)("MlpPolicy", envs, seed=1, **settings)


@functools.lru_cache(2)  # the two libraries take turns
def warm_model(library: str, algorithm: str, num_envs: str) -> Any:
    model = make_model(importlib.import_module(library), algorithm, int(num_envs))
    model.set_logger(Logger(None, []))  # its own makes a folder at each `learn`
    return model.learn(WARM_UP + 20)  # compiles too


def speed(model: Any, seconds: float) -> float:
    started, first_step = time.perf_counter(), model.num_timesteps
    while time.perf_counter() - started < seconds:
        model.learn(20, reset_num_timesteps=False)  # PPO rounds this up to a whole update
    return (model.num_timesteps - first_step) / (time.perf_counter() - started)


if __name__ == "__main__":
    print(0, flush=True)  # the imports are done, so others can be timed
    for line in sys.stdin:
        *settings, seconds = line.split()
        print(speed(warm_model(*settings), float(seconds)), flush=True)

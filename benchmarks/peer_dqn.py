"""Prints a peer's steps a second at CleanRL's settings. dqn_against_peers.py runs this."""

import importlib
import sys
import time

import ale_py
import gymnasium as gym
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

COMPILATION_STEPS = 40

if __name__ == "__main__":
    library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[sys.argv[1]])
    warm_up, total, buffer_size = map(int, sys.argv[2:5])
    epsilon = float(sys.argv[5])
    gym.register_envs(ale_py)
    model = library.DQN(
        "CnnPolicy",
        VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=1), 4),
        learning_rate=1e-4,
        buffer_size=buffer_size,
        learning_starts=warm_up,
        batch_size=32,
        train_freq=4,
        gradient_steps=1,
        target_update_interval=1_000,
        exploration_initial_eps=epsilon,
        exploration_final_eps=epsilon,
        seed=1,
    )
    model.learn(warm_up + COMPILATION_STEPS)
    started, first_step = time.perf_counter(), model.num_timesteps
    model.learn(total - first_step, reset_num_timesteps=False)
    print((model.num_timesteps - first_step) / (time.perf_counter() - started))

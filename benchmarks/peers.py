"""Stable-Baselines3, its sb3-contrib, and SBX. This runs in the peers' own Python environment.

peers.py score sbx SAC Pendulum-v1 SEED FOLDER
    Trains, and writes each episode's return to metrics.jsonl in that folder.
peers.py speed
    For each line that it reads, such as `sbx PPO 64 1.5` with the environments and the seconds, it
    trains that long and prints the steps a second.
"""

import functools
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize


def make_atari(env_id: str, num_envs: int, seed: int) -> Any:
    importlib.import_module("ale_py")  # registers the games
    return VecFrameStack(make_atari_env(env_id, num_envs, seed), 4)


# For time_to_score.py: the tuned settings of DLR-RM/rl-baselines3-zoo, hyperparams/


def falling(start: float) -> Callable[[float], float]:
    return lambda remaining: start * remaining


MUJOCO_PPO = dict(steps=1e6, normalize=True, wide=True, n_steps=512)
MUJOCO_SAC = dict(steps=1e6, learning_starts=10_000)
ZOO_SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("PPO", "CartPole-v1"): dict(
        steps=1e5,
        envs=8,
        n_steps=32,
        batch_size=256,
        gae_lambda=0.8,
        gamma=0.98,
        n_epochs=20,
        learning_rate=falling(1e-3),
        clip_range=falling(0.2),
    ),
    ("SAC", "Pendulum-v1"): dict(steps=2e4, learning_rate=1e-3),
    ("PPO", "Pendulum-v1"): dict(
        steps=1e5,
        envs=4,
        n_steps=1024,
        gamma=0.9,
        learning_rate=1e-3,
        use_sde=True,
        sde_sample_freq=4,
    ),
    ("PPO", "LunarLander-v3"): dict(
        steps=1e6, envs=16, n_steps=1024, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01
    ),
    ("DQN", "LunarLander-v3"): dict(
        steps=1e5,
        learning_rate=6.3e-4,
        batch_size=128,
        buffer_size=50_000,
        learning_starts=0,
        target_update_interval=250,
        train_freq=4,
        gradient_steps=4,
        exploration_fraction=0.12,
        exploration_final_eps=0.1,
        policy_kwargs=dict(net_arch=[256, 256]),
    ),
    ("SAC", "HalfCheetah-v4"): MUJOCO_SAC,
    ("PPO", "HalfCheetah-v4"): dict(
        MUJOCO_PPO,
        batch_size=64,
        gamma=0.98,
        learning_rate=2.0633e-05,
        ent_coef=0.000401762,
        clip_range=0.1,
        n_epochs=20,
        gae_lambda=0.92,
        max_grad_norm=0.8,
        vf_coef=0.58096,
    ),
    ("SAC", "Hopper-v4"): MUJOCO_SAC,
    ("PPO", "Hopper-v4"): dict(
        MUJOCO_PPO,
        batch_size=32,
        gamma=0.999,
        learning_rate=9.80828e-05,
        ent_coef=0.00229519,
        n_epochs=5,
        gae_lambda=0.99,
        max_grad_norm=0.7,
        vf_coef=0.835671,
    ),
    ("PPO", "PongNoFrameskip-v4"): dict(
        steps=1e7,
        envs=8,
        n_steps=128,
        n_epochs=4,
        batch_size=256,
        learning_rate=falling(2.5e-4),
        clip_range=falling(0.1),
        ent_coef=0.01,
    ),
}


class WriteReturns(BaseCallback):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.file = (folder / "metrics.jsonl").open("w", buffering=1)

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if episode := info.get("episode"):  # on Atari, a whole game with its unclipped score
                row = {"global_step": self.num_timesteps, "charts/episodic_return": episode["r"]}
                print(json.dumps(row, default=float), file=self.file)
        return True


def wide_networks(library: str) -> dict[str, Any]:
    module, name = ("jax.nn", "relu") if library == "sbx" else ("torch.nn", "ReLU")
    return dict(
        log_std_init=-2,
        ortho_init=False,
        activation_fn=getattr(importlib.import_module(module), name),
        net_arch=dict(pi=[256, 256], vf=[256, 256]),
    )


def train_for_score(library: str, algorithm: str, env_id: str, seed: int, folder: Path) -> None:
    settings = dict(ZOO_SETTINGS[algorithm, env_id])
    steps, count = int(settings.pop("steps")), settings.pop("envs", 1)
    envs: Any
    if "NoFrameskip" in env_id:
        policy, envs = "CnnPolicy", make_atari(env_id, count, seed)
    else:
        policy, envs = "MlpPolicy", make_vec_env(env_id, count, seed)
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
    if settings.pop("wide", False):
        settings["policy_kwargs"] = wide_networks(library)
    kind = getattr(importlib.import_module(library), algorithm)
    model = kind(policy, envs, seed=seed, **settings)
    model.set_logger(Logger(None, []))
    model.learn(steps, WriteReturns(folder))


# For steps_per_second.py: the settings of our own cases

WARM_UP = 200
make_pong = functools.partial(make_atari, "PongNoFrameskip-v4", seed=1)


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


def answer_speeds() -> None:
    print(0, flush=True)  # the imports are done, so others can be timed
    for line in sys.stdin:
        *settings, seconds = line.split()
        print(speed(warm_model(*settings), float(seconds)), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["score", library, algorithm, env_id, seed, folder]:
            train_for_score(library, algorithm, env_id, int(seed), Path(folder))
        case ["speed"]:
            answer_speeds()
        case _:
            sys.exit(__doc__)

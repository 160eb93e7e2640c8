"""Trains Stable-Baselines3 or SBX with RL Zoo's settings. For time_to_score.py.

python benchmarks/zoo_peer.py sbx SAC Pendulum-v1 SEED FOLDER

Each episode's return goes to metrics.jsonl in that folder. The settings are those of
DLR-RM/rl-baselines3-zoo, hyperparams/.
"""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize


def falling(start: float) -> Callable[[float], float]:
    return lambda remaining: start * remaining


MUJOCO_PPO = dict(steps=1e6, normalize=True, wide=True, n_steps=512)
MUJOCO_SAC = dict(steps=1e6, learning_starts=10_000)
SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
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


def train(library: str, algorithm: str, env_id: str, seed: int, folder: Path) -> None:
    settings = dict(SETTINGS[algorithm, env_id])
    steps, count = int(settings.pop("steps")), settings.pop("envs", 1)
    envs: Any
    if "NoFrameskip" in env_id:
        importlib.import_module("ale_py")  # registers the games
        policy, envs = "CnnPolicy", VecFrameStack(make_atari_env(env_id, count, seed), 4)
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


if __name__ == "__main__":
    library, algorithm, env_id, seed, folder = sys.argv[1:]
    train(library, algorithm, env_id, int(seed), Path(folder))

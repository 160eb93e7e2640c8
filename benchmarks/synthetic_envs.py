"""Screens for the benchmarks: `synthetic_envs:Quiz-v0` and `synthetic_envs:Static-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np


class Static(gym.Env):
    """Random pixels, which do not compress. The first pixel tells which half of the actions pay."""

    def __init__(self, shape: tuple[int, ...], actions: int) -> None:
        self.shape, self.actions = shape, actions
        self.observation_space = gym.spaces.Box(0, 1, shape, np.float32)
        self.action_space = gym.spaces.Discrete(actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float((action < self.actions / 2) == (self.screen[0, 0] < 0.5))
        return self._draw(), reward, False, False, {}

    def _draw(self) -> np.ndarray:
        self.screen = self.np_random.random(self.shape, np.float32)
        return self.screen


_ENTRY = f"{__name__}:Static"
gym.register("Quiz-v0", _ENTRY, max_episode_steps=1, kwargs={"shape": (12, 12), "actions": 2})
gym.register(
    "Static-v0", _ENTRY, max_episode_steps=500, kwargs={"shape": (162, 288), "actions": 2000}
)

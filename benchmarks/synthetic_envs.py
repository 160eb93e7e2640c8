"""Screens for the benchmarks: `synthetic_envs:Quiz-v0`, and likewise `Static-v0` and `Catch-v0`."""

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


class Catch(gym.Env):
    """Move a paddle under a falling ball: 1 for a catch, -1 for a miss. Chance scores -0.6."""

    observation_space = gym.spaces.Box(0, 255, (20, 20, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)  # left, stay, right

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.ball = int(self.np_random.integers(5))
        self.fallen, self.paddle = 0, 2
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + action - 1, 0), 4)
        self.fallen += 1
        if self.fallen < 4:
            return self._draw(), 0.0, False, False, {}
        return self._draw(), 1.0 if self.ball == self.paddle else -1.0, True, False, {}

    def _draw(self) -> np.ndarray:
        grid = np.zeros((5, 5, 1), np.uint8)
        grid[self.fallen, self.ball] = grid[4, self.paddle] = 255
        return grid.repeat(4, axis=0).repeat(4, axis=1)


gym.register("Catch-v0", f"{__name__}:Catch")
_ENTRY = f"{__name__}:Static"
gym.register("Quiz-v0", _ENTRY, max_episode_steps=1, kwargs={"shape": (12, 12), "actions": 2})
gym.register(
    "Static-v0", _ENTRY, max_episode_steps=500, kwargs={"shape": (162, 288), "actions": 2000}
)

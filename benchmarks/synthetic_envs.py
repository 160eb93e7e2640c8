"""Environments for the benchmarks, such as `synthetic_envs:Static-v0`."""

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


class CartPoleWithoutVelocities(gym.ObservationWrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = gym.spaces.Box(-5, 5, (2,), np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[[0, 2]]


class Drift(gym.Env):
    """Keep a drifting point near 0, in episodes of 200 to 800 steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, is_continuous: bool = False) -> None:
        self.action_space = gym.spaces.Box(0, 1, (1,)) if is_continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.left = 0.0, int(self.np_random.integers(200, 800))
        return np.array([self.position, self.left / 800], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position += 0.1 * (float(np.sum(action)) - 0.5) + self.np_random.normal(0, 0.02)
        self.left -= 1
        obs = np.array([self.position, self.left / 800], np.float32)
        return obs, -min(abs(self.position), 1), self.left == 0, False, {}


class Career(Drift):
    """Each episode starts further out than the last, and rewards follow a table that is read on."""

    def __init__(self, is_continuous: bool = False) -> None:
        super().__init__(is_continuous)
        self.level, self.row = 0, 0
        self.prices = np.random.uniform(0.5, 1.5, 997)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed)
        self.level += 1
        self.position = obs[0] = 0.05 * self.level
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        self.row = (self.row + 1) % len(self.prices)
        return obs, reward * self.prices[self.row], terminated, truncated, info


# A maze: Start, Key, Door, walls (#) and pits (x).
PLAN = """
#############
#S..#...#...#
#...#.x.#.x.#
#.......#..K#
#...#...#.###
#D###.#.....#
#############
"""
CELLS = np.array([list(row) for row in PLAN.split()])
SHADES = {".": 0, "S": 0, "#": 100, "x": 50, "K": 200, "D": 150}
BACKGROUND = np.vectorize(SHADES.get)(CELLS).astype(np.uint8)
START = tuple(np.argwhere(CELLS == "S")[0])
PLAYER, PLAYER_WITH_KEY = 225, 255
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))


class KeyDoor(gym.Env):
    """The door is a wall without the key. With it, it opens and pays 1. A pit is fatal."""

    action_space = gym.spaces.Discrete(len(MOVES))
    observation_space = gym.spaces.Box(0, 255, (2 * len(CELLS), 2 * len(CELLS[0])), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cells, self.place, self.has_key = CELLS.copy(), START, False
        self.background = BACKGROUND.copy()
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        ahead = (self.place[0] + MOVES[action][0], self.place[1] + MOVES[action][1])
        if self.cells[ahead] != "#" and (self.cells[ahead] != "D" or self.has_key):
            self.place = ahead
        here = str(self.cells[self.place])
        self.has_key |= here == "K"
        if here in "KD":
            self.cells[self.place], self.background[self.place] = ".", SHADES["."]
        return self._draw(), float(here == "D"), here == "x", False, {}

    def _draw(self) -> np.ndarray:
        shades = self.background.copy()
        shades[self.place] = PLAYER_WITH_KEY if self.has_key else PLAYER
        return shades.repeat(2, axis=0).repeat(2, axis=1)


gym.register("KeyDoor-v0", f"{__name__}:KeyDoor", max_episode_steps=100)
gym.register(
    "Static-v0",
    f"{__name__}:Static",
    max_episode_steps=500,
    kwargs={"shape": (162, 288), "actions": 2000},
)

"""Environments for the benchmarks, such as `synthetic_envs:Catch-v0` and `synthetic_envs:Slow`."""

import time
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


class Shapes(gym.Env):
    """Steer a square to a disc, past three drifting bars. The observation is a dict."""

    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (64, 64, 3), np.uint8),
        body=gym.spaces.Box(-1, 1, (8,), np.float32),
    )
    action_space = gym.spaces.Discrete(4)
    MOVES = np.array([(0, 2), (2, 0), (0, -2), (-2, 0)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.places = self.np_random.integers(0, 56, (5, 2))  # the square, the disc and the bars
        self.colours = self.np_random.integers(60, 256, (5, 3))
        self.steps = 0
        return self._draw(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.places[0] += self.MOVES[action]
        self.places[2:] += self.np_random.integers(-1, 2, (3, 2))
        self.places = self.places.clip(0, 56)
        self.steps += 1
        has_arrived = bool(np.abs(self.places[0] - self.places[1]).max() < 6)
        return self._draw(), float(has_arrived), has_arrived, self.steps == 100, {}

    def _draw(self) -> dict[str, np.ndarray]:
        camera = np.full((64, 64, 3), (20, 30, 50), np.uint8)
        rows, columns = np.mgrid[-3.5:4, -3.5:4]
        square, disc, bar = np.ones((8, 8), bool), rows**2 + columns**2 < 16, abs(rows) < 2
        for (top, left), shape, colour in zip(
            self.places, [square, disc, bar, bar, bar], self.colours, strict=True
        ):
            camera[top : top + 8, left : left + 8][shape] = colour
        return {"camera": camera, "body": self.np_random.uniform(-1, 1, 8).astype(np.float32)}


class CartPoleWithoutVelocities(gym.ObservationWrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = gym.spaces.Box(-5, 5, (2,), np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[[0, 2]]


class Slow(gym.Env):
    """Name the sign of a number, and wait 5 ms for the answer, as for a simulator elsewhere."""

    observation_space = gym.spaces.Box(-1, 1, (4,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.rows, self.steps = self.np_random.uniform(-1, 1, (101, 4)).astype(np.float32), 0
        return self.rows[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(0.005)
        reward = float(action == (self.rows[self.steps, 0] > 0))
        self.steps += 1
        return self.rows[self.steps], reward, self.steps == 100, False, {}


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


gym.register("Catch-v0", f"{__name__}:Catch")
_ENTRY = f"{__name__}:Static"
gym.register(
    "Static-v0", _ENTRY, max_episode_steps=500, kwargs={"shape": (162, 288), "actions": 2000}
)

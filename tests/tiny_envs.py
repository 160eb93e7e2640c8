"""Environments whose right answers are known. Their ids are `tiny_envs:Const-v0` and so on."""

import random
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Const(gym.Env):
    """One observation and a reward for ever. Only a time limit ends it."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, reward=1.0):
        self.action_space = Discrete(2)
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.reward, False, False, {}


class Counter(gym.Env):
    """The observation is (a number drawn for this environment, episode, step)."""

    observation_space = Box(0, 1e6, (3,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.name, self.episode = self.np_random.integers(1e6), -1
        self.episode += 1
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, self.time == 3, False, {}

    def observe(self):
        return np.array([self.name, self.episode, self.time], np.float32)


class Catch(gym.Env):
    """Move a paddle under a falling ball: 1 for a catch, -1 for a miss. Chance scores -0.6."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space = Box(0, 255, (20, 20, 1), np.uint8)
    action_space = Discrete(3, start=-1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.height, self.paddle = self.np_random.integers(5), 0, 2
        return self.observe(), {}

    def step(self, action):
        assert action in (-1, 0, 1)
        self.paddle = np.clip(self.paddle + action, 0, 4)
        self.height += 1
        landed = self.height == 4
        return (
            self.observe(),
            landed * (1.0 if self.ball == self.paddle else -1.0),
            landed,
            False,
            {},
        )

    def observe(self):
        grid = np.zeros((5, 5), np.uint8)
        grid[self.height, self.ball] = grid[4, self.paddle] = 255
        return grid.repeat(4, 0).repeat(4, 1)[..., None]

    def render(self):
        return self.observe()[:19, :19].repeat(3, 2)  # an odd size, which H.264 cannot hold


class Bandit(gym.Env):
    """Episodes of one step: say which of two random numbers is larger."""

    observation_space = Box(0, 1, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = self.np_random.random(2, np.float32)
        return self.numbers, {}

    def step(self, action):
        reward = (action == self.numbers.argmax()) + self.np_random.normal(0, 0.1)
        return np.zeros(2, np.float32), reward, True, False, {}


class Dice(gym.Env):
    """Two steps, which pay 0 or 1 and then 0 or 2. So the returns 0 to 3 are equally likely."""

    observation_space = Box(0, 1, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([1, 0]), {}

    def step(self, action):
        self.time += 1
        reward = float(self.time * self.np_random.integers(2))
        return np.float32([0, 1]), reward, self.time == 2, False, {}


class Screen(gym.Env):
    """Episodes of one step: say in which half of a screen the bright bar is."""

    def __init__(self, shape=(12, 16), dtype="uint8", white=255, actions=2):
        self.observation_space = Box(0, white, shape, dtype)
        self.action_space = Discrete(actions)
        self.screen = np.zeros(shape, dtype)  # drawn over each time, as games do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half = self.np_random.integers(2)
        self.screen[:] = 0
        rows = self.screen if len(self.screen) > 3 else self.screen.swapaxes(0, 1)
        rows[self.half * len(rows) // 2 :][:2] = self.observation_space.high.max()
        return self.screen, {}

    def step(self, action):
        return self.screen.copy(), float(action == self.half), True, False, {}


class Faulty(Const):
    """Goes wrong in the way that a file named `fault` says, from its 60th step on."""

    steps = 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.steps += 1
        fault = Path("fault").read_text() if self.steps >= 60 and Path("fault").exists() else None
        if fault == "raise":
            raise ConnectionError("the game has gone")
        return obs * (np.nan if fault == "obs" else 1), np.nan if fault == "reward" else 1, *rest


class Single(Const):
    """Allows one instance at a time, as a real game may."""

    running = False

    def __init__(self):
        super().__init__()
        assert not Single.running
        Single.running = True

    def close(self):
        Single.running = False


class Aim(gym.Env):
    """Episodes of one step. The observation says where between its bounds the best action is."""

    def __init__(self, low=(0, -5), high=(1, 15)):
        self.observation_space = Box(-1, 1, (1,), np.float64)
        self.action_space = Box(np.array(low, float), np.array(high, float), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.share = self.np_random.uniform(0.2, 0.8)
        return np.array([2 * self.share - 1]), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action)
        shares = (action - space.low) / (space.high - space.low)
        return np.zeros(1), -10 * np.mean((shares - self.share) ** 2), True, False, {}


class Luck(gym.Env):
    """A poor state and a rich one. Action 1 has a price, and makes the rich one more likely."""

    REWARDS = np.array([[-1.5, -2.0], [2.5, 1.5]])  # [state, action]
    CHANCES = np.array([[0.3, 0.7], [0.4, 0.6]])  # that the next state is the rich one
    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return np.array([self.state], np.float32), {}

    def step(self, action):
        reward = self.REWARDS[self.state, action]
        self.state = int(self.np_random.random() < self.CHANCES[self.state, action])
        return np.array([self.state], np.float32), reward, False, False, {}


class Walk(gym.Env):
    """Long episodes, which draw from every kind of generator that a seed can reach."""

    observation_space = Box(-1e3, 1e3, (2,))

    def __init__(self, is_continuous=False, ignores_seed=""):
        self.action_space = Box(-1, 1, (1,)) if is_continuous else Discrete(2)
        self.ignores_seed = ignores_seed  # in "reset", "step" or "reward"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.own = np.random.default_rng(seed)
        self.position, self.left = self.noise("reset"), self.np_random.integers(20, 60)
        return np.float32([self.position, self.left / 60]), {}

    def step(self, action):
        self.position += float(np.sum(action)) - 0.5 + self.noise("step")
        self.left -= 1
        reward = self.noise("reward") - abs(self.position)
        return np.float32([self.position, self.left / 60]), reward / 10, self.left == 0, False, {}

    def noise(self, where):
        own = np.random.default_rng() if where == self.ignores_seed else self.own
        return own.normal() + np.random.normal() + random.gauss(0, 1)


def continuous(entry_point):
    """The same environment with an action from -1 to 1, which it ignores."""

    def make():
        env = entry_point()
        env.action_space = Box(-1, 1, (1,))
        return env

    return make


gym.register("Aim-v0", Aim, disable_env_checker=True)
gym.register(
    "GridAim-v0",
    Aim,
    kwargs=dict(low=[[0.1] * 2] * 3, high=[[0.3] * 2] * 3),
    disable_env_checker=True,
)
gym.register("UnboundedAim-v0", Aim, kwargs={"high": (1, np.inf)}, disable_env_checker=True)
gym.register("ContinuousConst-v0", continuous(Const), max_episode_steps=10)
gym.register("ContinuousCounter-v0", continuous(Counter))
gym.register("Walk-v0", Walk)
gym.register("Single-v0", Single, max_episode_steps=10)
gym.register("Bandit-v0", Bandit)
gym.register("Dice-v0", Dice)
gym.register("Luck-v0", Luck, max_episode_steps=10)
gym.register("Faulty-v0", Faulty, max_episode_steps=10)
for name, options in {
    "Grey": {},
    "Colour": dict(shape=(12, 16, 3)),
    "ChannelsFirst": dict(shape=(3, 12, 16), dtype="float32", white=1),
    "Float255": dict(dtype="float64"),
    "Deep": dict(dtype="uint16", white=65535),
    "Long": dict(dtype="int64"),
    "Binary": dict(dtype="bool", white=1),
    "Large": dict(shape=(162, 288, 3), dtype="float32", white=1, actions=2000),
}.items():
    gym.register(f"{name}Screen-v0", Screen, kwargs=options, disable_env_checker=True)
gym.register("Const-v0", Const, max_episode_steps=10)
gym.register("Rich-v0", Const, max_episode_steps=10, kwargs={"reward": 5.0})
gym.register("Endless-v0", Const)
gym.register("Counter-v0", Counter)
gym.register("Catch-v0", Catch)

"""An environment that has the spaces that a test gives it, and returns what the test says."""

import copy
import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from frugalrl import make_envs

VECTOR, TWO = spaces.Box(-1, 1, (3,), np.float32), spaces.Discrete(2)
_numbers = itertools.count()


def make(obs_space=VECTOR, action_space=TWO, *, obs=None, info=None, members=None, **keywords):
    """Two environments with episodes of 4 steps. `obs` and `info` are functions of the step.

    The info tells the action that the environment got.
    """

    class Env(gym.Env):
        reward = 0.0

        def __init__(self):
            self.observation_space, self.action_space = copy.deepcopy(obs_space), action_space

        def show(self):
            return obs(self.time) if obs else self.observation_space.sample()

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time = 0
            self.observation_space.seed(int(self.np_random.integers(2**31)))
            return self.show(), info(0) if info else {}

        def step(self, action):
            assert action_space.contains(action)
            self.time += 1
            told = {"action": action} | (info(self.time) if info else {})
            return self.show(), self.reward, self.time == 4, False, told

    name = f"Ordered{next(_numbers)}"
    globals()[name] = type(name, (Env,), members or {})
    return make_envs(f"made_to_order:{name}", 2, 0, **keywords)


def play(envs, count):
    rng = np.random.default_rng(0)
    return [envs.step(envs.random_actions(rng)) for _ in range(count)]

"""Environments with a life of their own: state that outlasts an episode, or effects outside."""

import os
import socket
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle


class Sign(gym.Env):
    """Name the sign of the first number, ten times. Chance scores 5, and the best play 10."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    length = 10

    def __init__(self, continuous=False, shift=0.0, stretch=1.0, **unused):
        self.shift, self.stretch, self.options = shift, stretch, unused
        self.action_space = (
            spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)
        )

    def show(self):
        return (self.shift + self.stretch * self.x).astype(np.float32)

    def pay(self, action):
        return float((np.ravel(action)[0] > 0) == (self.x[0] > 0))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.x = 0, self.np_random.uniform(-1, 1, 3)
        return self.show(), {}

    def step(self, action):
        reward = self.pay(action)
        self.steps, self.x = self.steps + 1, self.np_random.uniform(-1, 1, 3)
        return self.show(), reward, self.steps == self.length, False, {}


def note(word):
    with open("world.txt", "a") as world:
        print(word, file=world)


def noted(word):
    return Path("world.txt").read_text().split().count(word) if Path("world.txt").exists() else 0


class Robot(Sign):
    """Each move and each seed leaves a mark in the world."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            note("seed")
            note(f"seed-{seed}")
        return super().reset(seed=seed)

    def step(self, action):
        note("move")
        return super().step(action)


class Camera(Robot):
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def show(self):
        return np.full((16, 16, 3), 100 + 100 * self.x[0], np.uint8)


class Connected(Robot):
    def __init__(self, **options):
        super().__init__(**options)
        self.line = socket.socket()

    def close(self):
        self.line.close()


class LocksLater(Sign):
    def step(self, action):
        self.lock = threading.Lock()
        return super().step(action)


class SeededTask(Sign):
    """The seed decides once whether the answer is flipped."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.flip = np.random.default_rng(seed).choice([-1, 1])
        return super().reset(seed=seed)

    def show(self):
        return np.float32(self.flip) * super().show()


class Curriculum(Sign):
    """An episode scores the number of episodes that this object has begun."""

    level = 0

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed)

    def pay(self, action):
        return float(self.level * (self.steps == 0))


class EasyCurriculum(Curriculum, EzPickle):
    def __init__(self, **options):
        Curriculum.__init__(self, **options)
        EzPickle.__init__(self, **options)


class ViewedCurriculum(Curriculum):
    """It raises its level through a view of an array."""

    def __init__(self, **options):
        super().__init__(**options)
        self.table = np.zeros((3, 4), order="F")
        self.corner = self.table[1:, ::-2]

    def reset(self, *, seed=None, options=None):
        self.corner += 1
        return super().reset(seed=seed)

    def pay(self, action):
        return self.table[2, 3] * (self.steps == 0)


class Teacher:
    level = 0


TEACHER, PLAN, EPISODES = Teacher(), {"level": 0}, 0


class SharedCurriculum(Curriculum):
    """All copies keep one level, in each of four places."""

    begun = 0

    def __init__(self, **options):
        super().__init__(**options)
        self.teacher, self.plan = TEACHER, PLAN

    def reset(self, *, seed=None, options=None):
        global EPISODES
        EPISODES += 1
        SharedCurriculum.begun += 1
        self.teacher.level += 1
        self.plan["level"] += 1
        return super().reset(seed=seed)


class Reader(Sign):
    """An episode scores the number on the next line of a file."""

    def __init__(self, data):
        super().__init__()
        self.file = open(data, encoding="utf-8")  # noqa: SIM115

    def reset(self, *, seed=None, options=None):
        self.level = int(self.file.readline().split()[0])
        return super().reset(seed=seed)

    pay = Curriculum.pay

    def close(self):
        self.file.close()


class Logged(gym.Wrapper):
    """Keeps a mean, and counts the steps to a limit of its own."""

    def __init__(self, env):
        super().__init__(env)
        self.return_mean, self.step_count = 0.0, 0

    def reset(self, **arguments):
        self.step_count = 0
        return self.env.reset(**arguments)

    def step(self, action):
        obs, reward, terminated, _, info = self.env.step(action)
        self.step_count += 1
        return obs, reward, terminated, self.step_count == 4, info


class Levels(gym.Wrapper):
    """The same curriculum, around any environment."""

    level = 0

    def reset(self, **arguments):
        self.level, self.is_first = self.level + 1, True
        return self.env.reset(**arguments)

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        reward, self.is_first = float(self.level * self.is_first), False
        return obs, reward, *rest


class Table(Sign):
    """Reads a data set from a file, and may write a log."""

    def __init__(self, data, journal=None, **options):
        super().__init__(**options)
        self.rows, self.journal = np.load(data, mmap_mode="r"), journal

    def step(self, action):
        if self.journal:
            with open(self.journal, "a") as journal:
                print(action, file=journal)
        return super().step(action)


class Service(Curriculum):
    def __init__(self, api_key, fails_at=None, **options):
        super().__init__(**options)
        self.header, self.fails_at = f"Bearer {api_key}", fails_at

    def step(self, action):
        note(self.header.split()[1][::-1])  # backwards, so that a search for it finds only ours
        if self.level == self.fails_at:
            raise PermissionError(f"401 for {self.header}")
        return super().step(action)


class Broker(Sign):
    def __init__(self):
        super().__init__()
        self.key = os.environ["BROKER_API_KEY"]


class Long(Sign):
    """Each step pays 1. With no length there is no end."""

    def __init__(self, length=None, **options):
        super().__init__(**options)
        self.length = length

    def pay(self, action):
        return 1.0


class Quits(Curriculum):
    """Leaves the process, as a game does when its window is closed."""

    moves = 0

    def __init__(self, status=None, **options):
        super().__init__(**options)
        self.status = status

    def step(self, action):
        self.moves += 1
        if self.moves == 105:
            sys.exit(self.status)
        return super().step(action)


class Hangs(Curriculum):
    """After ten episodes it has its run told to stop, and never answers."""

    def step(self, action):
        if self.level == 11 and not noted("hung"):
            note("hung")
            os.kill(int(os.environ["TRAINER"]), 15)
            time.sleep(600)
        return super().step(action)


class Heavy(Sign):
    def __init__(self):
        super().__init__()
        self.world = np.ones(50_000_000, np.uint8)
        note("made")


class Reach(gym.Env):
    """Move a point to a goal. The reward needs the step's own `info`."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    observation_space = spaces.Dict(achieved_goal=action_space, desired_goal=action_space)

    def show(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) < 0.15) - 1 - info["effort"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        self.place = np.clip(self.place + 0.2 * action, -1, 1).astype(np.float32)
        info = {"effort": 0.01 * float(action @ action), "action": action, "gear": "low"}
        info |= {"is_success": np.linalg.norm(self.place - self.goal) < 0.15, "junk": object()}
        return (
            self.show(),
            self.compute_reward(self.place, self.goal, info),
            False,
            self.steps == 20,
            info,
        )


class ReachInBatches(Reach):
    """Takes an array of infos, as Stable-Baselines3 passes it."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        infos = [info] if isinstance(info, dict) else info
        assert all(each["gear"] == "low" for each in infos)
        efforts = np.squeeze([0.01 * each["action"] @ each["action"] for each in infos])
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.15) - 1.0 - efforts


class Dense(gym.Wrapper):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)


def normalized(env):
    return gym.wrappers.NormalizeObservation(env)


def as_in_cleanrl(env):
    env = gym.wrappers.NormalizeObservation(gym.wrappers.RecordEpisodeStatistics(env))
    env = gym.wrappers.TransformObservation(env, lambda obs: np.clip(obs, -1.5, 1.5), None)
    return gym.wrappers.NormalizeReward(env)


def normalized_and_stacked(env):
    return gym.wrappers.FrameStackObservation(normalized(env), 2)


class Centred(gym.ObservationWrapper):
    """A normaliser as users write one, with no switch to freeze it."""

    def __init__(self, env):
        super().__init__(env)
        self.mean, self.count = np.zeros(3), 0

    def observation(self, obs):
        self.count += 1
        self.mean = self.mean + (obs - self.mean) / self.count
        return ((obs - self.mean) / 100).astype(np.float32)


def counted_then_scaled(env):
    return gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(env))


def only_scaled(env):
    return gym.wrappers.NormalizeReward(env)


def counted_then_clipped_and_cut(env):
    env = gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(env), 0, 0.5)
    return gym.wrappers.TimeLimit(env, 7)


class Lives(gym.Wrapper):
    """Ends an episode every four steps, while the counted game goes on."""

    def __init__(self, env):
        super().__init__(gym.wrappers.RecordEpisodeStatistics(env))
        self.is_over = True

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.is_over else (self.unwrapped.show(), {})

    def step(self, action):
        obs, reward, self.is_over, _, info = self.env.step(action)
        return obs, reward, self.is_over or self.unwrapped.steps % 4 == 0, False, info

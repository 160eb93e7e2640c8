"""The Gymnasium environments of one process."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from frugalrl.compute import machine, stopping
from frugalrl.envs import faults, goals, wrappers
from frugalrl.envs.checked import CheckedEnv
from frugalrl.envs.parts import Parts
from frugalrl.envs.pickling import Credentials
from frugalrl.envs.recipe import Recipe
from frugalrl.errors import NO_ROOM, UsageError

_LARGE_BYTES = 10e6


class Facts(NamedTuple):
    parts: Parts
    action_space: gym.Space
    time_limit: int | None
    has_statistics: bool


class Seen(NamedTuple):
    arrays: list[np.ndarray]  # a batch for each part
    masks: list[np.ndarray | None]
    infos: list[dict[str, Any]]


class Stepped(NamedTuple):
    last: Seen
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    after_resets: Seen | None  # None if there was no reset


class Group:
    def __init__(self, recipe: Recipe, seeds: list[int]) -> None:
        self._env_id = recipe.request.env_id
        self._may_hang = stopping.Abandonable(functools.partial(faults.hung, self._env_id))
        self.envs: list[CheckedEnv] = []
        self.bytes_each = 0.0
        with ExitStack() as on_failure:
            for seed in seeds:
                self._check_room(len(seeds))
                before = machine.resident_memory()
                self.envs.append(on_failure.enter_context(CheckedEnv(recipe, seed)))
                self.bytes_each = machine.resident_memory() - before  # the first loads libraries
            self._vector = gym.vector.SyncVectorEnv(
                [functools.partial(self.envs.__getitem__, index) for index in range(len(seeds))],
                copy=False,
                autoreset_mode=gym.vector.AutoresetMode.DISABLED,
            )
            on_failure.pop_all()
        self._before_reset: dict[int, Any] = {}  # generators of those that have just been reset
        self._next_seeds: list[int | None] = [None] * len(seeds)
        self._own_reward = goals.OwnReward()

    def facts(self) -> Facts:
        first = self.envs[0]
        return Facts(first.parts, first.action_space, first.time_limit, bool(self.statistics()))

    def start(self, seeds: list[int]) -> Seen:
        before = machine.resident_memory()
        first = self._seen(self._vector.reset(seed=list(seeds))[0])
        self.bytes_each += (machine.resident_memory() - before) / len(seeds)
        return first

    def memory(self) -> float:
        """Of them all."""
        return self.bytes_each * len(self.envs)

    def step(self, actions: np.ndarray) -> Stepped:
        with self._may_hang:
            result: tuple[Any, ...] = self._vector.step(actions)
        arrays, rewards, terminated, truncated, _ = result
        last, after_resets = self._seen(arrays), None
        game_over = terminated | truncated
        over = game_over.nonzero()[0].tolist()
        self._before_reset = {index: self._generator_state(index) for index in over}
        if over:
            after_resets = self._reset(game_over)
        return Stepped(last, rewards, terminated, truncated, after_resets)

    def plan_seeds(self, seeds: list[int | None]) -> None:
        """For the next reset of each. With None its generators go on."""
        self._next_seeds = list(seeds)

    def reseed(self, seeds: list[int | None]) -> Seen:
        """Reset now those that are given a seed."""
        self.plan_seeds(seeds)
        if any(chosen := [seed is not None for seed in seeds]):
            return self._reset(np.array(chosen))
        return self.seen()

    def seen(self) -> Seen:
        return self._seen(map(np.stack, zip(*(env.arrays for env in self.envs), strict=True)))

    def hold(self, is_held: list[bool]) -> None:
        for env, holds in zip(self.envs, is_held, strict=True):
            env.is_held = holds

    def snapshot(self) -> list[Any]:
        """With these, an episode that has not taken a step yet starts the same again."""
        indices = range(len(self.envs))
        return [self._before_reset.get(index) or self._generator_state(index) for index in indices]

    def restart(self, snapshot: list[Any], seeds: list[int | None]) -> Seen:
        """New episodes, with no new seed: that may be another task. None is for a loaded one."""
        for index, (env, state, seed) in enumerate(zip(self.envs, snapshot, seeds, strict=True)):
            if seed is not None:
                env.global_random.seed(seed)
                if self._generator_state(index):
                    env.np_random.bit_generator.state = state or np.random.PCG64(seed).state
        self._before_reset = dict(enumerate(snapshot))
        return self._seen(self._vector.reset()[0])

    def saved_size(self) -> int | str:
        """The bytes of a save of one, or why there can be none."""
        sizes: list[int] = []
        sink: Any = type("Sink", (), {"write": lambda _, x: sizes.append(memoryview(x).nbytes)})()
        return _failure_of(self.envs[0].save, sink, {}) or sum(sizes)

    def save(self, paths: list[Path], credentials: list[Credentials]) -> list[str | None]:
        """For each, why it was not saved."""
        failures = []
        for env, path, hidden in zip(self.envs, paths, credentials, strict=True):
            # For its owner alone: nobody can say what an object holds.
            with open(path, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
                failures.append(_failure_of(env.save, file, hidden))
            if failures[-1]:
                path.unlink()
        return failures

    def load(self, paths: list[Path | None], credentials: list[Credentials]) -> list[str | None]:
        """For each that has a file, why it was not loaded."""
        failures: list[str | None] = [None] * len(paths)
        for index, path in enumerate(paths):
            if path:
                with path.open("rb") as file:
                    failures[index] = _failure_of(self.envs[index].load, file, credentials[index])
        return failures

    def statistics(self) -> wrappers.Statistics:
        return wrappers.statistics_of(self.envs[0].env)

    def set_statistics(self, statistics: list[wrappers.Statistics]) -> None:
        for env, own in zip(self.envs, statistics, strict=True):
            wrappers.set_statistics(env.env, own)

    def goal_reward_reads_info(self) -> bool:
        return goals.reads_info(self._compute_reward())

    def goal_rewards(self, achieved: Any, desired: Any, infos: Any) -> np.ndarray:
        return self._own_reward(self._compute_reward(), achieved, desired, infos)

    def ram(self) -> np.ndarray:
        return np.stack([ale.getRAM() for ale in self._vector.get_attr("ale")])

    def render(self) -> np.ndarray:
        return np.asarray(self.envs[0].render())

    def close(self) -> None:
        self._vector.close()

    def _reset(self, chosen: np.ndarray) -> Seen:
        seeds = self._next_seeds.copy()
        for index in chosen.nonzero()[0].tolist():
            if (seed := seeds[index]) is not None:
                self.envs[index].global_random.seed(seed)
                self._next_seeds[index] = None
        with self._may_hang:
            return self._seen(self._vector.reset(seed=seeds, options={"reset_mask": chosen})[0])

    def _check_room(self, count: int) -> None:
        if len(self.envs) > 1 and self.bytes_each > _LARGE_BYTES:
            free, limit = machine.free_memory()
            if (count - len(self.envs)) * self.bytes_each > free:
                fitting = len(self.envs) + int(free / self.bytes_each)
                raise UsageError(
                    f"--num-envs: each {self._env_id} takes {self.bytes_each / 1e6:,.0f} MB of "
                    f"RAM, so only {fitting} of {count} fit ({limit})"
                )

    def _compute_reward(self) -> Any:
        """The outermost, as that gives the rewards of the steps too."""
        if not self.envs[0].has_wrapper_attr("compute_reward"):
            raise UsageError(
                f"--env-id {self._env_id} has no method "
                "compute_reward(achieved_goal, desired_goal, info), which new goals need"
            )
        return self.envs[0].get_wrapper_attr("compute_reward")

    def _seen(self, arrays: Any) -> Seen:
        return Seen(
            arrays=[batch.copy() for batch in arrays],
            masks=[env.mask for env in self.envs],
            infos=[env.info for env in self.envs],
        )

    def _generator_state(self, index: int) -> Any:
        bits = getattr(self.envs[index].np_random, "bit_generator", None)
        return bits.state if isinstance(bits, np.random.PCG64) else None  # Gymnasium's own kind


def _failure_of(attempt: Callable[..., None], *arguments: Any) -> str | None:
    try:
        attempt(*arguments)
    except Exception as error:  # pickle lets an object fail in any way
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        return f"{type(error).__name__}: {error}"
    return None

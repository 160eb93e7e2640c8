"""The Gymnasium environments of one process."""

import functools
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from frugalrl.envs.checked import CheckedEnv
from frugalrl.envs.parts import Parts
from frugalrl.envs.recipe import Recipe


class Facts(NamedTuple):
    parts: Parts
    action_space: gym.Space
    time_limit: int | None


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
        self._is_atari = recipe.atari_protocol is not None
        with ExitStack() as on_failure:
            self.envs = [on_failure.enter_context(CheckedEnv(recipe, seed)) for seed in seeds]
            self._vector = gym.vector.SyncVectorEnv(
                [functools.partial(self.envs.__getitem__, index) for index in range(len(seeds))],
                copy=False,
                autoreset_mode=gym.vector.AutoresetMode.DISABLED,
            )
            on_failure.pop_all()
        self._before_reset: dict[int, Any] = {}  # generators of those that have just been reset
        self._next_seeds: list[int | None] = [None] * len(seeds)

    def facts(self) -> Facts:
        first = self.envs[0]
        return Facts(first.parts, first.action_space, first.time_limit)

    def start(self, seeds: list[int]) -> Seen:
        return self._seen(self._vector.reset(seed=list(seeds))[0])

    def step(self, actions: np.ndarray) -> Stepped:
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
        return self._seen(map(np.stack, zip(*(env.arrays for env in self.envs), strict=True)))

    def hold(self, is_held: list[bool]) -> None:
        for env, holds in zip(self.envs, is_held, strict=True):
            env.is_held = holds

    def snapshot(self) -> list[Any]:
        """With these, an episode that has not taken a step yet starts the same again."""
        indices = range(len(self.envs))
        return [self._before_reset.get(index) or self._generator_state(index) for index in indices]

    def restart(self, snapshot: list[Any], seeds: list[int]) -> Seen:
        reset_seeds: list[int | None] = list(seeds)
        for index, (env, state) in enumerate(zip(self.envs, snapshot, strict=True)):
            env.is_held = False
            env.global_random.seed(seeds[index])
            if state and not self._is_atari:  # the emulator has a generator of its own
                env.np_random.bit_generator.state = state
                reset_seeds[index] = None
        self._before_reset = dict(enumerate(snapshot))
        return self._seen(self._vector.reset(seed=reset_seeds)[0])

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
        return self._seen(self._vector.reset(seed=seeds, options={"reset_mask": chosen})[0])

    def _seen(self, arrays: Any) -> Seen:
        return Seen(
            arrays=[batch.copy() for batch in arrays],
            masks=[env.mask for env in self.envs],
            infos=[env.info for env in self.envs],
        )

    def _generator_state(self, index: int) -> Any:
        bits = getattr(self.envs[index].np_random, "bit_generator", None)
        return bits.state if isinstance(bits, np.random.PCG64) else None  # Gymnasium's own kind

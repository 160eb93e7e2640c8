"""Environments run by Gymnasium: the user's own, and Atari with a random frame skip."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from frugalrl import credentials
from frugalrl.envs import arguments, atari, faults, infos
from frugalrl.envs.actions import wants_mask
from frugalrl.envs.base import Envs, GoalReward, numbered_seeds
from frugalrl.envs.checked import SCORE
from frugalrl.envs.group import Group, Seen
from frugalrl.envs.recipe import Recipe
from frugalrl.envs.request import Outcome, RawObs, Request
from frugalrl.envs.spec import MASK_KEY
from frugalrl.envs.wrappers import Frozen, Normalizer, Statistics

_SEED_PERIOD = 500  # short, as a seed costs little and a step may cost much
_OF_EPISODES = ("starts", "_scores", "_lengths", "_best_successes")


class GymnasiumEnvs(Envs):
    backend = "gymnasium"

    def __init__(
        self,
        source: Any,
        name: str,
        atari_protocol: atari.Protocol | None,
        request: Request,
        seeds: list[int],
        is_users: bool = False,
    ) -> None:
        self.is_users = is_users or bool(request.wrappers)
        if atari_protocol is not None:
            size, stack = atari_protocol.frame_size, atari_protocol.stack
            request = dataclasses.replace(request, frame_size=size, frame_stack=stack)
        wrappers = tuple(map(arguments.load_wrapper, request.wrappers))
        self._recipe = Recipe(source, wrappers, request, atari_protocol)
        self._seeds = seeds
        self._seed_period = _SEED_PERIOD if atari_protocol is None else atari.SEED_PERIOD
        self._loaded = [False] * len(seeds)  # which are objects of an earlier command
        self._group = _make_group(self._recipe, seeds)
        try:
            self._start(name, request)
        except BaseException:
            self.close()
            raise

    @property
    def ram(self) -> np.ndarray:
        return self._group.ram() if self.is_atari else super().ram

    def snapshot(self) -> Any:
        return self._group.snapshot()

    def render(self) -> np.ndarray:
        return self._group.render()

    def close(self) -> None:
        self._group.close()

    def statistics(self) -> Statistics:
        return self._group.statistics() if self.has_statistics else {}

    def set_statistics(self, statistics: Statistics) -> None:
        if self.has_statistics:
            self._group.set_statistics([{} if loaded else statistics for loaded in self._loaded])

    def normalizer(self) -> Normalizer | None:
        outermost = self._group.envs[0].env
        return outermost.normalizer() if isinstance(outermost, Frozen) else None

    @functools.cached_property
    def saved_size(self) -> int | str:
        """The bytes of one object's file, or why there can be none."""
        return self._group.saved_size()

    def save_objects(self, paths: list[Path]) -> list[str | None]:
        """For each, why it was not saved."""
        return self._group.save(paths, [credentials.known] * self.num_envs)

    def load_objects(self, paths: list[Path | None]) -> list[str | None]:
        """For each that has a file, why it was not loaded. Then `go_on` or `restart`."""
        failures = self._group.load(paths, [credentials.known] * self.num_envs)
        self._loaded = [bool(path and not why) for path, why in zip(paths, failures, strict=True)]
        return failures

    def episodes_so_far(self) -> dict[str, np.ndarray]:
        """What is kept of them here, beside the objects."""
        stacks = {f"frames {i}": x.obs for i, x in enumerate(self._observer.frames) if x}
        return stacks | {name: getattr(self, name) for name in _OF_EPISODES}

    def go_on(self, episodes: Mapping[str, np.ndarray]) -> None:
        for name in _OF_EPISODES:
            setattr(self, name, episodes[name])
        for index, frames in enumerate(self._observer.frames):
            if frames:
                frames.obs = episodes[f"frames {index}"]
        self._begin(self._started(self._group.seen()), new_games=np.zeros(self.num_envs, bool))

    def _start(self, name: str, request: Request) -> None:
        parts, action_space, time_limit, self.has_statistics = self._group.facts()
        first = self._group.start(self._seeds)
        self.bytes_each = max(self._group.memory(), 0) / len(self._seeds)
        self._infos = first.infos
        self._is_masked = first.masks[0] is not None
        self._lacks_mask = wants_mask(action_space, request) and not self._is_masked
        is_discrete = isinstance(action_space, gym.spaces.Discrete)
        self._action_dtype = action_space.dtype if is_discrete else None

        protocol = f"{name} on Gymnasium"
        if (atari_protocol := self._recipe.atari_protocol) is not None:
            used = atari_protocol.start_options() | request.kwargs
            protocol = atari_protocol.describe(name, request.episodic_life, "ale-py", used)
            self._lives = _lives(first)
        super().__init__(
            request,
            parts,
            self._raw(first),
            action_space,
            time_limit=time_limit,
            protocol=protocol,
            is_atari=atari_protocol is not None,
        )
        if not (request.structured or self.is_atari) and self.obs.ndim > 2:
            shape = "x".join(map(str, self.obs.shape[1:]))
            self.protocol += f"; {self.obs.dtype} observations of {shape}"

    def _restart(self, snapshot: Any, step: int) -> RawObs:
        if self.record or self.is_atari:  # the emulator has a generator of its own
            self._hold(np.zeros(self.num_envs, bool))
            return self._reseed(np.full(self.num_envs, step))
        seeds = self._seeds_of(np.where(self._loaded, 0, step))
        return self._started(self._group.restart(snapshot or [None] * self.num_envs, seeds))

    def _reseed(self, numbers: np.ndarray) -> RawObs:
        return self._started(self._group.reseed(self._seeds_of(numbers)))

    def _plan_seeds(self, number: int, is_due: np.ndarray) -> None:
        self._group.plan_seeds(self._seeds_of(np.where(is_due, number, 0)))

    def _hold(self, is_held: np.ndarray) -> None:
        self._group.hold(is_held.tolist())

    def _seeds_of(self, numbers: np.ndarray) -> list[int | None]:
        seeds = {number: numbered_seeds(self._seeds, number) for number in set(numbers.tolist())}
        return [seeds[number][env] if number else None for env, number in enumerate(numbers)]

    def _started(self, first: Seen) -> RawObs:
        self._infos = first.infos
        if self.is_atari:
            self._lives = _lives(first)
        return self._raw(first)

    def _step(self, actions: np.ndarray) -> Outcome:
        if self._action_dtype is not None:
            actions = actions.astype(self._action_dtype)
        seen, rewards, terminated, truncated, seen_after_resets = self._group.step(actions)
        self._infos = seen.infos
        game_over = terminated | truncated
        last = self._raw(seen)
        after_resets = last if seen_after_resets is None else self._raw(seen_after_resets)
        if self.is_atari:
            lives = _lives(seen)
            self.lost_life = lives < self._lives
            if self._request.episodic_life:  # as in envpool, the last life ends only with the game
                terminated = terminated | (self.lost_life & (lives > 0))
            self._lives = np.where(game_over, 0, lives)
        if self._lacks_mask and MASK_KEY in seen.infos[0]:
            faults.warn_once(
                f"the {MASK_KEY} in the info of {self._request.env_id} is not used, because "
                "`reset` gives none"
            )
        ended = game_over.nonzero()[0].tolist()
        scores = {env: seen.infos[env].pop(SCORE) for env in ended if SCORE in seen.infos[env]}
        return Outcome(
            last, rewards, terminated, truncated, game_over, after_resets, scores, seen.infos
        )

    def _raw(self, seen: Seen) -> RawObs:
        return RawObs(seen.arrays, seen.masks if self._is_masked else None)

    def _info_of(self, env: int) -> dict[str, Any]:
        return self._infos[env]

    def _successes(self) -> np.ndarray | None:
        if not any("success" in info for info in self._infos):
            return None
        return np.array([infos.number(info.get("success")) for info in self._infos], float)

    def _find_goal_reward(self) -> tuple[GoalReward, bool]:
        return self._group.goal_rewards, self._group.goal_reward_reads_info()


def _make_group(recipe: Recipe, seeds: list[int]) -> Any:
    if recipe.request.processes <= 1:
        return Group(recipe, seeds)
    from frugalrl.envs.processes import Processes  # only on POSIX, and only when asked for

    return Processes(recipe, seeds, min(recipe.request.processes, len(seeds)))


def _lives(seen: Seen) -> np.ndarray:
    return np.array([info["lives"] for info in seen.infos])

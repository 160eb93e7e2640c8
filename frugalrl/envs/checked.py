"""One Gymnasium environment, seeded in full, with its output held to its spaces."""

import os
import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import gymnasium as gym
import numpy as np

from frugalrl.envs import faults, parts, pickling, wrappers
from frugalrl.envs.actions import wants_mask
from frugalrl.envs.global_random import GlobalRandom
from frugalrl.envs.recipe import Recipe
from frugalrl.envs.spec import MASK_KEY, leaf_at

SCORE = "frugalrl/score"  # in the info at an episode's end, on its way to `Outcome.scores`
_WAY_OUT = (
    "as in the old Gym API. In Gymnasium, `reset(*, seed=None, options=None)` returns (obs, info) "
    "and `step` returns (obs, reward, terminated, truncated, info). Change it so, or wrap it in "
    "shimmy's GymV21CompatibilityV0."
)


class CheckedEnv(gym.Wrapper):
    """Its observation is a tuple of the parts' arrays.

    The info and the mask are kept aside, because a vector environment would merge the infos into
    arrays, which fails when their values differ in type.
    """

    def __init__(self, recipe: Recipe, seed: int) -> None:
        self._request = recipe.request
        self.global_random = GlobalRandom(seed)
        with self.global_random:
            env, self.time_limit = recipe.make()
        super().__init__(env)
        try:
            for name in ("observation_space", "action_space"):
                if not isinstance(getattr(env, name, None), gym.Space):
                    raise self._fault(f"has no {name} from gymnasium.spaces")
            self._wants_mask = wants_mask(env.action_space, self._request)
            self.parts = parts.split(env.observation_space, self._request, self._wants_mask)
        except BaseException:
            env.close()
            raise
        self.observation_space = gym.spaces.Tuple(part.space for part in self.parts.arrays)
        self.info: dict[str, Any] = {}
        self.mask: np.ndarray | None = None
        self._mask_source: str | None = None
        self._has_started = False
        self.arrays: tuple[np.ndarray, ...] = ()  # the newest observation
        self.is_held = False
        self.step_info: dict[str, Any] = {}  # of the last step, whatever reset came after it
        self._counter = wrappers.score_counter(env)
        self._outer_numbers = pickling.outer_numbers(env)
        self._games = 0  # that the counter had seen when this episode began

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        counter = self._counter
        steps = counter.episode_lengths if counter else 0
        with self.global_random:
            try:
                result = self.env.reset(**arguments)
            except TypeError as error:
                if any(f"unexpected keyword argument '{key}'" in str(error) for key in arguments):
                    raise self._fault(f"takes no seed or options in `reset`, {_WAY_OUT}") from error
                raise
            if not (isinstance(result, tuple | list) and len(result) == 2 and _is_info(result[1])):
                raise self._fault(f"returned no info from `reset`, {_WAY_OUT}")
            arrays = self._observed(*result)
        if counter:
            # A wrapper may end an episode at a lost life, and keep the reset from the game.
            if counter.episode_count == self._games and counter.episode_lengths >= steps > 0:
                self.step_info[SCORE] = None
            self._games = counter.episode_count
        return arrays, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.is_held:
            return self.arrays, 0.0, False, False, {}
        with self.global_random:
            try:
                obs, reward, terminated, truncated, info = self.env.step(action)
            except ValueError as error:  # here, or in any wrapper on the way
                if "expected 5, got 4" in str(error):
                    raise self._fault(f"returned four values from `step`, {_WAY_OUT}") from error
                raise
            arrays = self._observed(obs, info)
        if type(reward) is not float:
            reward = float(self._single(reward, "a reward"))
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = bool(self._single(terminated or False, "`terminated`"))
            truncated = bool(self._single(truncated or False, "`truncated`"))
        self.step_info = self.info
        if (terminated or truncated) and (score := self._counted_score()) is not None:
            self.info[SCORE] = float(self._single(score, "a score"))
        return arrays, reward, terminated, truncated, {}

    def save(self, file: IO[bytes], credentials: pickling.Credentials) -> None:
        info = b""
        with suppress(Exception):  # it may hold anything, and training does not depend on it
            info = pickle.dumps(self.step_info)
        if any(os.fsencode(secret) in info for secret in credentials.values()):
            info = b""
        extras = self.global_random, self.arrays, self.mask, self._games, info
        pickling.dump(self.env, extras, file, credentials, self._outer_numbers)

    def load(self, file: IO[bytes], credentials: pickling.Credentials) -> None:
        """The new object is not closed, as the saved one may name the same simulator."""
        self.env, extras = pickling.load(file, self.env, credentials)
        self.global_random, self.arrays, self.mask, self._games, info = extras
        self.info = self.step_info = pickle.loads(info) if info else {}
        self._counter = wrappers.score_counter(self.env)

    def render(self) -> Any:
        with GlobalRandom(0):  # a video must not change the episode
            return self.env.render()

    def close(self) -> None:
        with self.global_random:
            self.env.close()

    def _counted_score(self) -> Any:
        if self._counter:
            return self._counter.episode_returns
        counted = self.info.get("episode")  # as Stable-Baselines3's Monitor writes it
        return counted.get("r") if isinstance(counted, Mapping) else None

    def _observed(self, obs: Any, info: Any) -> tuple[np.ndarray, ...]:
        self.info = dict(info) if isinstance(info, Mapping) else {}  # it may reuse its dict
        if self._wants_mask:
            self.mask = self._read_mask(obs)
        self.arrays = tuple([self._array(part, obs) for part in self.parts.arrays])
        return self.arrays

    def _array(self, part: parts.Part, obs: Any) -> np.ndarray:
        space = part.space
        try:
            value = leaf_at(obs, part.keys)
        except (LookupError, TypeError) as error:
            raise self._fault(f"did not return {part.title}, which its space has") from error
        if part.unflattened is not None:
            value = gym.spaces.flatten(part.unflattened, value)
        array = self._numbers(value, part)
        if array.shape != space.shape:
            size = np.prod(space.shape)
            is_joined = not self._request.structured and bool(part.keys)
            if array.size != size or not (size == 1 or is_joined):
                deed = (
                    f"returned {part.title} of shape {array.shape}, but its space has {space.shape}"
                )
                raise self._fault(deed)
            array = array.reshape(space.shape)
        if array.dtype == space.dtype:
            return array
        with np.errstate(over="ignore", invalid="ignore"):  # an overflow is blamed with the batch
            cast = array.astype(space.dtype)
        if cast.dtype.kind != "f" and (cast != array).any():
            culprit = array[cast != array].flat[0]
            raise self._fault(
                f"returned {part.title} with {culprit} in it, but its space is of {space.dtype}"
            )
        return cast

    def _numbers(self, value: Any, what: parts.Part | str) -> np.ndarray:
        try:
            array = np.asarray(value)
            if array.dtype.kind == "O" and not any(item is None for item in array.flat):
                array = array.astype(float)  # such as a row of a pandas table
            if array.dtype.kind in "fiub":
                return array
        except (ValueError, TypeError, OverflowError):
            pass
        title = what if isinstance(what, str) else what.title
        raise self._fault(f"returned {title} that is not made of numbers: {value!r:.80}")

    def _single(self, value: Any, what: str) -> Any:
        array = self._numbers(value, what)
        if array.size != 1:
            raise self._fault(f"returned {what} of shape {array.shape}, not one number")
        return array.item()

    def _read_mask(self, obs: Any) -> np.ndarray | None:
        if not self._has_started:
            self._has_started = True
            self._mask_source = self._find_mask()
        if self._mask_source == "observation":
            mask = obs.get(MASK_KEY)
        elif self._mask_source == "info":
            mask = self.info.get(MASK_KEY)
        elif self._mask_source == "method":
            mask = self.env.get_wrapper_attr("action_masks")
            mask = mask() if callable(mask) else mask
        else:
            return None
        if mask is None:
            return None
        if isinstance(mask, tuple | list) and all(np.ndim(choice) == 1 for choice in mask):
            mask = np.concatenate([[], *mask])  # one for each choice, as `space.sample` takes them
        array = self._numbers(mask, f"an {MASK_KEY}").ravel()
        if not ((array == 0) | (array == 1)).all():
            raise self._fault(f"gave an {MASK_KEY} that is not all 0 and 1: {mask!r:.80}")
        return array.astype(bool)

    def _find_mask(self) -> str | None:
        if self.parts.has_mask:
            return "observation"
        if self.info.get(MASK_KEY) is not None:
            return "info"
        return "method" if self.env.has_wrapper_attr("action_masks") else None

    def _fault(self, deed: str) -> Exception:
        return faults.fault(self._request.env_id, deed)


def _is_info(value: Any) -> bool:
    return value is None or isinstance(value, Mapping)

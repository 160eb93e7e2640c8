"""A trained policy, for environments that the user steps."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from frugalrl.envs import wrappers
from frugalrl.envs.translating import Translator
from frugalrl.errors import UsageError
from frugalrl.run import evaluation, policies


class Agent:
    """What `frugalrl.load` gives. Row i of each batch must come from the same environment."""

    def __init__(self, trained: evaluation.Trained, seed: int) -> None:
        self.model = trained.model
        self.obs: Any = None  # the last batch, as the network saw it
        self.carry: Any = None  # the policy's memory after it
        self._policy = policies.with_memory(trained.policy)
        self._translator = Translator(trained.envs)
        self._keys = evaluation.step_keys((seed, evaluation.AFTERWARDS))
        self._first_carry = functools.lru_cache(maxsize=1)(self._policy.init_carry)
        self._remembers = self._translator.stacks_frames or self._policy.remembers()
        self._takes_sample = takes_sample(self._policy.act)
        self._starts: np.ndarray | None = None  # None before a first batch, of any size
        self._statistics, self._normalizer = trained.notes.statistics, trained.envs.normalizer()

    def act(self, obs: Any, masks: Any = None, *, sample: bool | None = None) -> np.ndarray:
        """The environment's actions, for a vector environment's batch or a list of observations.

        With `sample` False they are greedy, with True drawn, and by default as in an evaluation.
        """
        if sample is not None and not self._takes_sample:
            raise UsageError(
                "this script's policy has no `sample` argument, so it acts only as in an "
                "evaluation. Give `load` a script whose policy has one."
            )
        if self._normalizer:
            obs = self._normalizer.of_batch(obs)
        raw = self._translator.read(obs, masks)
        starts = self._starts_of(len(raw.arrays[0]))
        self.obs = self._translator.convert(self._translator.prepare(raw, starts))
        first = self._first_carry(len(starts))
        carry = first if starts.all() else policies.cleared(first, self.carry, starts)
        options = {} if sample is None else {"sample": bool(sample)}
        key = next(self._keys)
        actions, self.carry = self._policy.act(self.model, self.obs, key, carry, **options)
        self._starts = np.zeros(len(starts), bool)
        return self._translator.decode(np.array(actions))

    def freeze(self, env: gym.Env) -> gym.Env:
        """Give the model's statistics to the wrappers of `env`, and leave normalising to those."""
        if missing := self._statistics.keys() - wrappers.statistics_of(env).keys():
            raise UsageError(
                f"freeze: wrap the environment as in training. It lacks {min(missing)}"
            )
        self._normalizer = None
        return wrappers.Frozen(env, self._statistics)

    def reset(self, which: ArrayLike | None = None) -> None:
        """Forget the episodes of these rows, given as a boolean for each; by default of all."""
        if which is None or self._starts is None:
            self._starts = None
            return
        which = np.atleast_1d(which)
        if which.dtype != bool or which.shape != self._starts.shape:
            raise UsageError(f"reset takes a boolean for each of {len(self._starts)} rows: {which}")
        self._starts = self._starts | which

    def _starts_of(self, size: int) -> np.ndarray:
        if self._starts is None or not self._remembers:
            return np.ones(size, bool)
        if size != len(self._starts):
            raise UsageError(
                f"this agent remembers {len(self._starts)} episodes, and the batch has {size} "
                "rows. Call agent.reset() before a batch of another size."
            )
        return self._starts


def takes_sample(policy: Callable[..., Any]) -> bool:
    return "sample" in inspect.signature(policy).parameters

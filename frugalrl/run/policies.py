"""A script's policy as an evaluation calls it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from frugalrl.envs import Envs

Policy = Callable[[Any, Any, jax.Array], Any]  # (model, obs, key) -> actions


@dataclass(frozen=True)
class PolicyWithMemory:
    act: Callable[..., tuple[Any, Any]]  # (model, obs, key, carry) -> actions, carry
    init_carry: Callable[[int], Any]  # a tree of arrays, with a row for each environment

    def remembers(self) -> bool:
        return any(np.size(leaf) for leaf in jax.tree.leaves(self.init_carry(1)))

    def playing(self, envs: Envs) -> Policy:
        """It keeps the carry of these environments, and clears a row where an episode starts."""
        carry = first = self.init_carry(envs.num_envs)

        def policy(model: Any, obs: Any, key: jax.Array) -> Any:
            nonlocal carry
            actions, carry = self.act(model, obs, key, cleared(first, carry, envs.starts))
            return actions

        return policy


def cleared(first: Any, carry: Any, starts: np.ndarray) -> Any:
    """The carry, with the rows of `first` where an episode starts."""

    def merged(first: Any, latest: Any) -> np.ndarray:
        rows = np.array(latest)
        rows[starts] = np.asarray(first)[starts]
        return rows

    return jax.tree.map(merged, first, carry)


def with_memory(policy: Policy | PolicyWithMemory) -> PolicyWithMemory:
    """One that has none gets an empty carry."""
    if isinstance(policy, PolicyWithMemory):
        return policy

    @functools.wraps(policy)  # for its signature
    def act(model: Any, obs: Any, key: jax.Array, carry: Any, **options: Any) -> tuple[Any, Any]:
        return policy(model, obs, key, **options), carry

    return PolicyWithMemory(act, init_carry=lambda num_envs: ())

"""A script's policy as an evaluation calls it."""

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

    def playing(self, envs: Envs) -> Policy:
        """It keeps the carry of these environments, and clears a row where an episode starts."""
        carry = first = self.init_carry(envs.num_envs)

        def cleared(first: Any, latest: Any) -> np.ndarray:
            rows = np.array(latest)
            rows[envs.starts] = np.asarray(first)[envs.starts]
            return rows

        def policy(model: Any, obs: Any, key: jax.Array) -> Any:
            nonlocal carry
            actions, carry = self.act(model, obs, key, jax.tree.map(cleared, first, carry))
            return actions

        return policy

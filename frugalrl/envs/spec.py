"""The shapes and types of what an environment gives and takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True)
class ArraySpec:
    """One array of one step, with no axis for the environments or the batch."""

    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float32
    stacked: bool = False  # whether the first axis is a sliding stack of frames, oldest first

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, *self.shape), self.dtype)


@dataclass(frozen=True, eq=False)
class Spec:
    """All that a script needs to know of its environments to build networks and a replay."""

    obs: Any  # an ArraySpec, or a dict of them
    first_obs: Any  # of the first environment, as a batch of one
    action: ArraySpec
    num_actions: int  # how many discrete actions there are, or the size of a continuous one
    action_bounds: np.ndarray | None  # [2, num_actions], lowest and highest; None if discrete

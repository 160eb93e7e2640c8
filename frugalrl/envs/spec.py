"""The shapes and types of what an environment gives and takes, and how a network reads them."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

MASK_KEY = "action_mask"
Path = tuple[str, ...]  # the keys that lead to a leaf; none for a bare array


@dataclass(frozen=True)
class ArraySpec:
    """One array of one step, with no axis for the environments or the batch."""

    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float32
    stacked: bool = False  # whether the first axis is a sliding stack of frames, oldest first
    kind: Literal["vector", "picture", "grid", "mask"] = "vector"
    channel_axes: tuple[int, ...] = ()  # of a picture or a grid: all but its height and width
    levels: tuple[int, int] = (0, 0)  # of a grid: the lowest number in a cell, and the highest

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, *self.shape), self.dtype)

    def channels_last(self, batch: Any) -> Any:
        """Pictures or grids as [batch, height, width, channels], the oldest frame's first."""
        leading = batch.ndim - len(self.shape)
        sides = [axis for axis in range(len(self.shape)) if axis not in self.channel_axes]
        order = [leading + axis for axis in (*sides, *self.channel_axes)]
        channels = math.prod(self.shape[axis] for axis in self.channel_axes)
        batch = batch.transpose(*range(leading), *order)
        return batch.reshape(*batch.shape[: leading + 2], channels)

    def one_hot(self, batch: Any) -> Any:
        """Grids as float32 [batch, height, width, channels x levels]. 0 and 1 stay as they are."""
        cells = self.channels_last(batch).astype(np.float32)
        if self.levels == (0, 1):
            return cells
        lowest, highest = self.levels
        top = highest - lowest
        levels = np.arange(top + 1, dtype=np.float32).reshape(*[1] * cells.ndim, -1)
        heights = cells[..., None] - lowest
        # A number above the highest level is not lost: the last channel grows with it.
        excess = (heights > top) * (levels == top) * heights / top
        hot = (heights == levels) + excess
        return hot.reshape(*cells.shape[:-1], cells.shape[-1] * (top + 1))

    def flat(self, batch: Any) -> Any:
        """As float32 [batch, size]."""
        leading = batch.shape[: batch.ndim - len(self.shape)]
        return batch.reshape(*leading, math.prod(self.shape)).astype(np.float32)


class Inputs(NamedTuple):
    """The leaves of a batch of observations, each list in the order of their names."""

    pictures: list[Any]  # [batch, height, width, channels], in their own dtype
    vectors: list[Any]  # float32 [batch, size]
    grids: list[Any]  # float32 [batch, height, width, channels], one-hot and ready for use


@dataclass(frozen=True)
class Layout:
    """What each leaf of an observation is. Hashable, so that a Flax module can hold it."""

    leaves: tuple[tuple[Path, ArraySpec], ...]

    def inputs(self, obs: Any) -> Inputs:
        """For NumPy and JAX arrays, under `jit` too. The batch may have several axes."""
        inputs = Inputs(pictures=[], vectors=[], grids=[])
        for path, leaf in self.leaves:
            batch = leaf_at(obs, path)
            if leaf.kind == "picture":
                inputs.pictures.append(leaf.channels_last(batch))
            elif leaf.kind == "grid":
                inputs.grids.append(leaf.one_hot(batch))
            elif leaf.kind == "vector":
                inputs.vectors.append(leaf.flat(batch))
        return inputs

    def mask(self, obs: Any) -> Any:
        """Which actions are legal, as booleans [batch, num_actions]. None if all always are."""
        for path, leaf in self.leaves:
            if leaf.kind == "mask":
                return leaf_at(obs, path)
        return None


@dataclass(frozen=True, eq=False)
class Spec:
    """All that a script needs to know of its environments to build networks and a replay."""

    obs: Any  # an ArraySpec, or a dict of them
    first_obs: Any  # of the first environment, as a batch of one
    action: ArraySpec
    num_actions: int  # discrete actions, summed over the choices; or a continuous one's size
    action_bounds: np.ndarray | None  # [2, num_actions], lowest and highest; None if discrete
    choices: tuple[int, ...] = ()  # the options of each discrete choice; none if continuous

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(tuple(leaves_of(self.obs)))


def leaves_of(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Of nested dicts, in the order of their keys, which is JAX's order too."""
    if isinstance(tree, dict):
        for key in sorted(tree):
            yield from leaves_of(tree[key], (*path, key))
    else:
        yield path, tree


def tree_of(leaves: Iterable[tuple[Path, Any]]) -> Any:
    tree: dict[str, Any] = {}
    for path, leaf in leaves:
        if not path:
            return leaf
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf
    return tree


def leaf_at(tree: Any, keys: Iterable[Any]) -> Any:
    for key in keys:
        tree = tree[key]
    return tree


def leaf_name(path: Path) -> str:
    return ".".join(path) or "observation"

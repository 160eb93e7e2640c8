"""Whether an array is a vector, a picture or a grid, and where its channels are."""

from typing import Any

import numpy as np
from gymnasium import spaces

from frugalrl.envs.request import Channels
from frugalrl.envs.spec import ArraySpec

MAX_LEVELS = 32  # of a grid whose space gives its bounds
GUESSED_LEVELS = (0, 15)  # of one whose space claims far more, as MiniGrid's does
_GRID_SIDES, _GUESSED_GRID_SIDES = range(3, 65), range(3, 33)
_SHORTEST_FLOAT_SIDE = 8  # a narrower array is a table, such as a row for each car


def channel_axes(shape: tuple[int, ...], channels: Channels, structured: bool) -> tuple[int, ...]:
    """Of an array with 2 to 4 axes. The first of four is a stack."""
    if len(shape) == 2:
        return ()
    first, middle, last = shape[-3:]
    if channels != "auto":
        is_first = channels == "first"
    elif not structured:  # the rule that stored models were trained with
        is_first = len(shape) == 3 and first < last
    elif (first == middle) != (middle == last):  # two equal sides are the height and the width
        is_first = middle == last
    else:
        is_first = first < last
    if len(shape) == 3:
        return (0,) if is_first else (2,)
    return (0, 1) if is_first else (0, 3)


def by_shape(batch: np.ndarray, channels: Channels, structured: bool) -> ArraySpec:
    """A picture or a vector."""
    shape = batch.shape[1:]
    shortest = 3 if batch.dtype == np.uint8 else _SHORTEST_FLOAT_SIDE
    is_table = structured and len(shape) == 2 and min(shape) < shortest
    if is_table or len(shape) not in (2, 3, 4):
        return ArraySpec(shape, batch.dtype)
    return picture(batch, channel_axes(shape, channels, structured))


def picture(batch: np.ndarray, axes: tuple[int, ...], stacked: bool = False) -> ArraySpec:
    return ArraySpec(batch.shape[1:], batch.dtype, stacked, "picture", axes)


def as_grid(
    batch: np.ndarray, space: Any, channels: Channels, is_grid: bool | None
) -> ArraySpec | None:
    """None unless these are whole numbers that name things. `is_grid` overrules the guess."""
    shape = batch.shape[1:]
    if batch.dtype.kind == "f" or len(shape) not in (2, 3, 4) or is_grid is False:
        return None
    axes = channel_axes(shape, channels, structured=True)
    sides = [side for axis, side in enumerate(shape) if axis not in axes]
    is_binary = isinstance(space, spaces.MultiBinary)
    lowest, highest = (0, 1) if is_binary else (int(space.low.min()), int(space.high.max()))
    if 0 < highest - lowest < MAX_LEVELS:
        levels = lowest, highest
        looks_like_one = all(side in _GRID_SIDES for side in sides)
    else:
        levels = GUESSED_LEVELS
        is_small = batch.min() >= 0 and 0 < batch.max() <= GUESSED_LEVELS[1]
        looks_like_one = is_small and all(side in _GUESSED_GRID_SIDES for side in sides)
    if is_grid or looks_like_one:
        return ArraySpec(shape, batch.dtype, False, "grid", axes, levels)
    return None


def describe(leaf: ArraySpec) -> str:
    size = "x".join(map(str, leaf.shape))
    if leaf.kind in ("vector", "mask"):
        return f"a {leaf.kind} of {size}"
    words = [f"a {size} {np.dtype(leaf.dtype)} {leaf.kind}"]
    if leaf.kind == "grid":
        words[0] += " of whole numbers from {} to {}".format(*leaf.levels)
    if leaf.stacked or len(leaf.shape) == 4:
        words.append(f"{leaf.shape[0]} frames")
    if axes := leaf.channel_axes[len(words) - 1 :]:
        place = "last" if axes[0] == len(leaf.shape) - 1 else "first"
        words.append(f"{leaf.shape[axes[0]]} channel{'s' * (leaf.shape[axes[0]] > 1)} {place}")
    return ", ".join(words)

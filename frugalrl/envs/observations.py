"""From the arrays that an environment returns to the observations that a script sees."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from frugalrl.envs import faults, kinds, screens
from frugalrl.envs.parts import Part, Parts
from frugalrl.envs.request import Request
from frugalrl.envs.spec import MASK_KEY, ArraySpec, Path, leaf_name, tree_of
from frugalrl.errors import UsageError

MAX_ONE_HOT = 10_000  # a Discrete with more values is taken for a count


class Leaf:
    """One array of the script's observation, and the steps that make it."""

    def __init__(self, path: Path, first: np.ndarray) -> None:
        self.path = path
        self.example = first  # after the steps so far
        self.spec = ArraySpec(first.shape[1:], first.dtype)
        self.frames: screens.Frames | None = None
        self.conversion: Callable[[np.ndarray], np.ndarray] | None = None  # after the frames

    def make_vector(self, conversion: Callable[[np.ndarray], np.ndarray]) -> None:
        self.conversion = lambda x: conversion(x).astype(np.float32).reshape(len(x), -1)
        self.example = self.conversion(self.example)
        self.spec = ArraySpec(self.example.shape[1:], self.example.dtype)


class Observer:
    """Decides once what each part is, then checks and converts each batch."""

    def __init__(
        self, parts: Parts, first: list[np.ndarray], request: Request, comes_stacked: bool
    ) -> None:
        self._request, self.parts, self._parts = request, parts, parts.arrays
        self._checks = [
            (index, faults.check_floats, part.title)
            for index, part in enumerate(self._parts)
            if first[index].dtype.kind == "f"
        ]
        self.check(first)

        lone = self._parts[0]
        is_box = not lone.keys and isinstance(lone.space, spaces.Box) and first[0].ndim > 1
        self._joins = not (request.structured or is_box)
        if self._joins:
            self._leaves = [Leaf((), self._joined(first))]
        else:
            self._leaves = [
                self._leaf(part, batch, comes_stacked)
                for part, batch in zip(self._parts, first, strict=True)
            ]
        self.grids = tuple(leaf_name(x.path) for x in self._leaves if x.spec.kind == "grid")
        if unknown := set(request.grids or ()) - set(self.grids):
            raise UsageError(f"{request.env_id} has no grid of whole numbers named {min(unknown)}")
        if request.frame_size or request.frame_stack:
            self._add_frames()
        if request.actions in ("continuous", "either"):
            self._flatten()

        # Floats hold large whole numbers. Those that stay integers are stored in 32 bits.
        for index, (part, batch) in enumerate(zip(self._parts, first, strict=True)):
            dtype = self._leaves[0 if self._joins else index].example.dtype
            if dtype.kind in "iu" and batch.dtype.itemsize == 8:
                self._checks.append((index, faults.check_integers, part.title))
        self._is_bare = self._leaves[0].path == ()
        self.frames = [None] * len(first) if self._joins else [x.frames for x in self._leaves]

    def specs(self, mask: np.ndarray | None) -> Any:
        """An ArraySpec in the place of each array."""
        mask_spec = None if mask is None else ArraySpec(mask.shape[1:], mask.dtype, kind="mask")
        return self._assembled([leaf.spec for leaf in self._leaves], mask_spec)

    def describe(self) -> str:
        """For the end of a protocol."""
        leaves = self._leaves if self._request.structured else []
        lines = [f"{leaf_name(leaf.path)}: {kinds.describe(leaf.spec)}" for leaf in leaves]
        lines += [f"{name} is text, and is left out" for name in self.parts.texts]
        return "".join(f"; {line}" for line in lines)

    def check(self, arrays: list[np.ndarray]) -> None:
        for index, check, title in self._checks:
            check(self._request.env_id, title, arrays[index])

    def observe(
        self,
        arrays: list[np.ndarray],
        mask: np.ndarray | None,
        new_games: np.ndarray | bool = False,
    ) -> Any:
        """`new_games` is False after a step, True at a start, and else says which were reset."""
        self.check(arrays)
        framed = arrays.copy()
        for index, frames in enumerate(self.frames):
            if frames is not None:
                framed[index] = _framed(frames, framed[index], new_games)
        return self.convert(framed, mask)

    def convert(self, arrays: list[Any], mask: Any) -> Any:
        """All that comes after the frames. It keeps no state, and takes JAX's arrays too."""
        batches = [self._joined(arrays)] if self._joins else arrays.copy()
        for index, leaf in enumerate(self._leaves):
            if leaf.conversion is not None:
                batches[index] = leaf.conversion(batches[index])
        return batches[0] if self._is_bare and mask is None else self._assembled(batches, mask)

    def _assembled(self, values: list[Any], mask: Any) -> Any:
        obs = tree_of(zip([leaf.path for leaf in self._leaves], values, strict=True))
        if mask is None:
            return obs
        return ({"observation": obs} if self._is_bare else obs) | {MASK_KEY: mask}

    def _leaf(self, part: Part, first: np.ndarray, comes_stacked: bool) -> Leaf:
        request, space, leaf = self._request, part.space, Leaf(part.path, first)
        if isinstance(space, spaces.Discrete) and space.n > MAX_ONE_HOT:
            leaf.make_vector(lambda x: (x - space.start) / space.n)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            leaf.make_vector(lambda x: self._one_hot(part, x))
        elif isinstance(space, spaces.MultiBinary) and len(space.shape) != 3:
            leaf.make_vector(lambda x: x)
        elif comes_stacked:
            axes = (0,) if request.structured else kinds.channel_axes(space.shape, "auto", False)
            leaf.spec = kinds.picture(first, axes, stacked=True)
        else:
            leaf.spec = self._spec_of_array(part, first)
            is_lone_box = not part.keys and isinstance(space, spaces.Box) and first.ndim > 1
            if leaf.spec.kind == "vector" and not is_lone_box:
                leaf.make_vector(lambda x: x)
        return leaf

    def _spec_of_array(self, part: Part, first: np.ndarray) -> ArraySpec:
        request = self._request
        is_grid = None if request.grids is None else leaf_name(part.path) in request.grids
        # Whoever resizes the only array there is has said that it is a picture.
        is_screen = not part.keys and request.frame_size is not None
        may_be_grid = request.structured and not is_screen
        if may_be_grid and (grid := kinds.as_grid(first, part.space, request.channels, is_grid)):
            return grid
        is_framed = not part.keys and (request.frame_size or request.frame_stack)
        if is_framed and first.ndim == 3:
            return kinds.picture(first, ())
        return kinds.by_shape(first, request.channels, request.structured)

    def _add_frames(self) -> None:
        request = self._request
        for leaf in self._leaves:
            spec, stack = leaf.spec, request.frame_stack
            size = request.frame_size if spec.kind == "picture" else None  # cells have no mean
            if spec.kind == "vector" or not screens.is_picture(spec.shape) or not (size or stack):
                continue
            is_unstructured = not request.structured and request.channels == "auto"
            channels_first = spec.channel_axes == (0,)
            if is_unstructured:
                channels_first = screens.has_channels_first(spec.shape)
            leaf.frames = screens.Frames(size, stack, channels_first)
            leaf.example = leaf.frames.start(leaf.example)
            shape = leaf.example.shape[1:]
            axes = (0,) * bool(stack) + (len(shape) - 1,) * (len(spec.shape) == 3)
            if is_unstructured:
                axes = kinds.channel_axes(shape, "auto", structured=False)
            leaf.spec = dataclasses.replace(
                spec, shape=shape, stacked=bool(stack), channel_axes=axes
            )
        if not any(leaf.frames for leaf in self._leaves):
            shapes = ", ".join(str(part.space.shape) for part in self._parts)
            raise UsageError(
                f"{'--frame-size' if request.frame_size else '--frame-stack'} needs pictures, but "
                f"the observations of {request.env_id} have the shape {shapes}, so the flags for "
                "frames do not apply"
            )

    def _flatten(self) -> None:
        for leaf in self._leaves:
            spec = leaf.spec
            if leaf.conversion or (self._request.structured and spec.kind != "vector"):
                continue
            if spec.kind == "picture" and spec.dtype == np.uint8:
                raise self._request.misfit("vectors as observations, not pictures")
            leaf.make_vector(lambda x: x)

    def _joined(self, arrays: list[np.ndarray]) -> np.ndarray:
        """What Gymnasium's `flatten` gives, a batch at a time."""
        rows = []
        for part, batch in zip(self._parts, arrays, strict=True):
            is_category = isinstance(part.space, spaces.Discrete | spaces.MultiDiscrete)
            rows.append(
                self._one_hot(part, batch) if is_category else batch.reshape(len(batch), -1)
            )
        return rows[0].__array_namespace__().concatenate(rows, axis=1)

    def _one_hot(self, part: Part, batch: np.ndarray) -> np.ndarray:
        space = part.space
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        indices = (batch.astype(np.int64) - space.start).reshape(len(batch), -1)
        is_outside = ((indices < 0) | (indices >= sizes)).any(axis=1)
        if isinstance(batch, np.ndarray) and is_outside.any():
            deed = f"returned {part.title} of {batch[is_outside][0]}, which is not in {space}"
            raise faults.fault(self._request.env_id, deed)
        sizes = sizes.astype(np.int64)
        owners = np.repeat(np.arange(len(sizes)), sizes)  # of each column
        levels = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
        spread = indices if len(sizes) == 1 else indices[:, owners]
        return (spread == levels).astype(space.dtype)


def _framed(frames: screens.Frames, batch: np.ndarray, new_games: np.ndarray | bool) -> np.ndarray:
    if isinstance(new_games, np.ndarray):
        return frames.reset(batch, new_games)
    return frames.start(batch) if new_games else frames.advance(batch)

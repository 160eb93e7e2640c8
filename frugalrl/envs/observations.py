"""From the arrays that an environment returns to the observations that a script sees."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from PIL import Image

from frugalrl import errors
from frugalrl.envs.spec import MASK_KEY, ArraySpec, Channels, Path, Request, leaf_name, tree_of
from frugalrl.errors import UsageError

MAX_ONE_HOT = 10_000  # a Discrete with more values is taken for a count
EMBEDDED_COUNTS = range(257, 1_000_001)  # of the values of a Discrete, with `embed_states`
_LARGEST_FLOAT = np.finfo(np.float32).max
_FEW = 4096  # with more numbers BLAS may wake its threads


class Leaf:
    """One array of the script's observation, and the steps that make it."""

    def __init__(self, path: Path, first: np.ndarray) -> None:
        self.path = path
        self.example = first  # after the steps so far
        self.spec = ArraySpec(first.shape[1:], first.dtype)
        self.frames: Frames | None = None
        self.conversion: Callable[[np.ndarray], np.ndarray] | None = None  # after the frames

    def make_vector(self, conversion: Callable[[np.ndarray], np.ndarray]) -> None:
        self.conversion = lambda x: conversion(x).astype(np.float32).reshape(len(x), -1)
        self.example = self.conversion(self.example)
        self.spec = ArraySpec(self.example.shape[1:], self.example.dtype)

    def make_category(self, to_ids: Callable[[np.ndarray], np.ndarray], count: int) -> None:
        self.conversion = lambda x: to_ids(x).astype(np.int32).reshape(len(x))
        self.example = self.conversion(self.example)
        self.spec = ArraySpec((), self.example.dtype, kind="category", count=count)


class Observer:
    """Decides once what each part is, then checks and converts each batch."""

    def __init__(
        self, parts: Parts, first: list[np.ndarray], request: Request, comes_stacked: bool
    ) -> None:
        self._request, self.parts, self._parts = request, parts, parts.arrays
        self._checks = [
            (index, check_floats, part.title)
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
        if request.actions in ("continuous", "mixed", "either"):
            self._flatten()

        # Floats hold large whole numbers. Those that stay integers are stored in 32 bits.
        for index, (part, batch) in enumerate(zip(self._parts, first, strict=True)):
            dtype = self._leaves[0 if self._joins else index].example.dtype
            if dtype.kind in "iu" and batch.dtype.itemsize == 8:
                self._checks.append((index, check_integers, part.title))
        self._is_bare = self._leaves[0].path == ()
        self.frames = [None] * len(first) if self._joins else [x.frames for x in self._leaves]

    def specs(self, mask: np.ndarray | None) -> Any:
        """An ArraySpec in the place of each array."""
        mask_spec = None if mask is None else ArraySpec(mask.shape[1:], mask.dtype, kind="mask")
        return self._assembled([leaf.spec for leaf in self._leaves], mask_spec)

    def describe(self) -> str:
        """For the end of a protocol."""
        leaves = self._leaves if self._request.structured else []
        lines = [f"{leaf_name(leaf.path)}: {describe_array(leaf.spec)}" for leaf in leaves]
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
        count = int(space.n) if isinstance(space, spaces.Discrete) else 0
        if request.embed_states and count in EMBEDDED_COUNTS:
            leaf.make_category(lambda x: self._indices(part, x), count)
        elif count > MAX_ONE_HOT:
            leaf.make_vector(lambda x: (x - space.start) / space.n)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            leaf.make_vector(lambda x: self._one_hot(part, x))
        elif isinstance(space, spaces.MultiBinary) and len(space.shape) != 3:
            leaf.make_vector(lambda x: x)
        elif comes_stacked:
            axes = (0,) if request.structured else channel_axes(space.shape, "auto", False)
            leaf.spec = image_spec(first, axes, stacked=True)
        else:
            leaf.spec = self._spec_of_array(part, first)
            is_lone_box = not part.keys and isinstance(space, spaces.Box) and first.ndim > 1
            if leaf.spec.kind == "vector" and not is_lone_box:
                leaf.make_vector(lambda x: x)
        return leaf

    def _spec_of_array(self, part: Part, first: np.ndarray) -> ArraySpec:
        request = self._request
        is_grid = None if request.grids is None else leaf_name(part.path) in request.grids
        # Whoever resizes the only array there is has said that it is an image.
        is_screen = not part.keys and request.frame_size is not None
        may_be_grid = request.structured and not is_screen
        if may_be_grid and (grid := grid_spec(first, part.space, request.channels, is_grid)):
            return grid
        is_framed = not part.keys and (request.frame_size or request.frame_stack)
        if is_framed and first.ndim == 3:
            return image_spec(first, ())
        return spec_by_shape(first, request.channels, request.structured)

    def _add_frames(self) -> None:
        request = self._request
        for leaf in self._leaves:
            spec, stack = leaf.spec, request.frame_stack
            size = request.frame_size if spec.kind == "picture" else None  # cells have no mean
            if spec.kind == "vector" or not is_image(spec.shape) or not (size or stack):
                continue
            is_unstructured = not request.structured and request.channels == "auto"
            channels_first = spec.channel_axes == (0,)
            if is_unstructured:
                channels_first = has_channels_first(spec.shape)
            leaf.frames = Frames(size, stack, channels_first)
            leaf.example = leaf.frames.start(leaf.example)
            shape = leaf.example.shape[1:]
            axes = (0,) * bool(stack) + (len(shape) - 1,) * (len(spec.shape) == 3)
            if is_unstructured:
                axes = channel_axes(shape, "auto", structured=False)
            leaf.spec = dataclasses.replace(
                spec, shape=shape, stacked=bool(stack), channel_axes=axes
            )
        if not any(leaf.frames for leaf in self._leaves):
            shapes = ", ".join(str(part.space.shape) for part in self._parts)
            raise UsageError(
                f"{'--frame-size' if request.frame_size else '--frame-stack'} needs images, but "
                f"the observations of {request.env_id} have the shape {shapes}, so the flags for "
                "frames do not apply"
            )

    def _flatten(self) -> None:
        for leaf in self._leaves:
            spec = leaf.spec
            if leaf.conversion or (self._request.structured and spec.kind != "vector"):
                continue
            if spec.kind == "picture" and spec.dtype == np.uint8:
                raise self._request.misfit("vectors as observations, not images")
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

    def _indices(self, part: Part, batch: np.ndarray) -> np.ndarray:
        """The values of a Discrete or MultiDiscrete counted from 0, as [batch, size]."""
        space = part.space
        indices = (batch.astype(np.int64) - space.start).reshape(len(batch), -1)
        is_outside = ((indices < 0) | (indices >= _value_counts(space))).any(axis=1)
        if isinstance(batch, np.ndarray) and is_outside.any():
            deed = f"returned {part.title} of {batch[is_outside][0]}, which is not in {space}"
            raise errors.environment_fault(self._request.env_id, deed)
        return indices

    def _one_hot(self, part: Part, batch: np.ndarray) -> np.ndarray:
        indices, sizes = self._indices(part, batch), _value_counts(part.space)
        owners = np.repeat(np.arange(len(sizes)), sizes)  # of each column
        levels = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
        spread = indices if len(sizes) == 1 else indices[:, owners]
        return (spread == levels).astype(part.space.dtype)


def _value_counts(space: Any) -> np.ndarray:
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def check_floats(env_id: str, what: str, batch: np.ndarray) -> None:
    if batch.size <= _FEW and np.vdot(batch, batch).item() < 1e30:  # the quickest test there is
        return
    if batch.min() >= -_LARGEST_FLOAT and batch.max() <= _LARGEST_FLOAT:
        return
    flaw = "NaN" if np.isnan(batch).any() else "a number that is infinite or too large for 32 bits"
    raise errors.environment_fault(env_id, f"returned {what} with {flaw} in it", FloatingPointError)


def check_integers(env_id: str, what: str, batch: np.ndarray) -> None:
    limits = np.iinfo(np.uint32 if batch.dtype.kind == "u" else np.int32)
    if batch.min() < limits.min or batch.max() > limits.max:
        deed = f"returned {what} with a number that is too large for 32 bits in it"
        raise errors.environment_fault(env_id, deed)


def _framed(frames: Frames, batch: np.ndarray, new_games: np.ndarray | bool) -> np.ndarray:
    if isinstance(new_games, np.ndarray):
        return frames.reset(batch, new_games)
    return frames.start(batch) if new_games else frames.advance(batch)


# The arrays that an observation space is made of

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Part(NamedTuple):
    keys: tuple[Any, ...]  # the keys and indices that lead to it
    space: Any  # one of ARRAY_SPACES
    unflattened: spaces.Space | None = None  # the environment's own, if that is none of them

    @property
    def path(self) -> Path:
        return tuple(map(str, self.keys))

    @property
    def title(self) -> str:
        """For messages."""
        return f"the observation {leaf_name(self.path)!r}" if self.keys else "an observation"


class Parts(NamedTuple):
    arrays: list[Part]
    texts: list[str]  # the names of those that are left out
    has_mask: bool  # whether the observation holds one, which is not among the arrays


def split_space(space: spaces.Space, request: Request, wants_mask: bool) -> Parts:
    """In the order in which Gymnasium flattens them."""
    arrays, texts, has_mask = [], [], False
    for keys, leaf in leaves_of_space(space):
        part = Part(keys, leaf)
        if wants_mask and keys[:1] == (MASK_KEY,):
            has_mask = True
        elif isinstance(leaf, ARRAY_SPACES):
            arrays += [part] if 0 not in part.space.shape else []
        elif _is_flattenable(leaf) and not (request.structured and _is_text(leaf)):
            arrays.append(Part(keys, spaces.flatten_space(leaf), unflattened=leaf))
        elif _is_text(leaf):
            texts.append(leaf_name(part.path))
        else:
            raise request.misfit(
                f"observations of a fixed size, but {leaf_name(part.path)} is a "
                f"{type(leaf).__name__}. Pad it or leave it out, with --env-wrappers"
            )
    if not arrays:
        raise request.misfit(f"numbers to observe, but there are none in {space}")
    return Parts(arrays, texts, has_mask)


def leaves_of_space(
    space: spaces.Space, keys: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each space in nested dicts and tuples, after the keys and indices that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        branches = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, branch in branches:
            yield from leaves_of_space(branch, (*keys, key))
    else:
        yield keys, space


def _is_text(space: spaces.Space) -> bool:
    return space.dtype is not None and np.dtype(space.dtype).kind in "US"


def _is_flattenable(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a space of the user's own
        return False


# Whether an array is a vector, an image or a grid, and where its channels are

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


def spec_by_shape(batch: np.ndarray, channels: Channels, structured: bool) -> ArraySpec:
    """An image or a vector."""
    shape = batch.shape[1:]
    shortest = 3 if batch.dtype == np.uint8 else _SHORTEST_FLOAT_SIDE
    is_table = structured and len(shape) == 2 and min(shape) < shortest
    if is_table or len(shape) not in (2, 3, 4):
        return ArraySpec(shape, batch.dtype)
    return image_spec(batch, channel_axes(shape, channels, structured))


def image_spec(batch: np.ndarray, axes: tuple[int, ...], stacked: bool = False) -> ArraySpec:
    return ArraySpec(batch.shape[1:], batch.dtype, stacked, "picture", axes)


def grid_spec(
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


def describe_array(leaf: ArraySpec) -> str:
    if leaf.kind == "category":
        return f"one of {leaf.count:,} states, embedded"
    size = "x".join(map(str, leaf.shape))
    if leaf.kind in ("vector", "mask"):
        return f"a {leaf.kind} of {size}"
    words = [f"a {size} {np.dtype(leaf.dtype)} {'grid' if leaf.kind == 'grid' else 'image'}"]
    if leaf.kind == "grid":
        words[0] += " of whole numbers from {} to {}".format(*leaf.levels)
    if leaf.stacked or len(leaf.shape) == 4:
        words.append(f"{leaf.shape[0]} frames")
    if axes := leaf.channel_axes[len(words) - 1 :]:
        place = "last" if axes[0] == len(leaf.shape) - 1 else "first"
        words.append(f"{leaf.shape[axes[0]]} channel{'s' * (leaf.shape[axes[0]] > 1)} {place}")
    return ", ".join(words)


# Resizing and stacking images


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3)


def height_and_width(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:] if has_channels_first(shape) else shape[:2]


class Frames:
    """Resizes and stacks one image. It keeps its dtype, and its channels go last."""

    def __init__(
        self, size: tuple[int, int] | None, stack: int | None, channels_first: bool
    ) -> None:
        self._size, self.stack, self._channels_first = size, stack, channels_first

    @property
    def shape(self) -> tuple[int, ...]:
        return self.obs.shape[1:]

    def start(self, screens: np.ndarray) -> np.ndarray:
        """The first observations of new games."""
        self.obs = self._filled(screens)
        return self.obs

    def advance(self, screens: np.ndarray) -> np.ndarray:
        frames = self._converted(screens)
        if self.stack:
            frames = np.concatenate([self.obs[:, 1:], frames[:, None]], axis=1)
        self.obs = frames
        return self.obs

    def reset(self, screens: np.ndarray, game_over: np.ndarray) -> np.ndarray:
        if game_over.any():
            self.obs = self.obs.copy()
            self.obs[game_over] = self._filled(screens[game_over])
        return self.obs

    def _filled(self, screens: np.ndarray) -> np.ndarray:
        frames = self._converted(screens)
        return frames[:, None].repeat(self.stack, axis=1) if self.stack else frames

    def _converted(self, screens: np.ndarray) -> np.ndarray:
        screens = np.moveaxis(screens, 1, -1) if self._channels_first else screens
        if self._size:
            return np.stack([_resized(screen, self._size) for screen in screens])
        return np.ascontiguousarray(screens)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] == min(shape) < shape[2]


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Each new pixel is the mean of those that it covers, so that small things do not vanish."""
    if image.ndim == 3:
        return np.stack([_resized(channel, size) for channel in np.moveaxis(image, -1, 0)], -1)
    pixels = Image.fromarray(image if image.dtype == np.uint8 else image.astype(np.float32))
    resized = np.asarray(pixels.resize(size[::-1], Image.Resampling.BOX))
    if image.dtype.kind == "i" or image.dtype.kind == "u" != resized.dtype.kind:
        resized = resized.round()
    return resized.astype(image.dtype)

"""The arrays that an observation space is made of."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from frugalrl.envs.request import Request
from frugalrl.envs.spec import MASK_KEY, Path, leaf_name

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


def split(space: spaces.Space, request: Request, wants_mask: bool) -> Parts:
    """In the order in which Gymnasium flattens them."""
    arrays, texts, has_mask = [], [], False
    for keys, leaf in _leaves(space, ()):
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


def _leaves(space: spaces.Space, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        branches = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, branch in branches:
            yield from _leaves(branch, (*keys, key))
    else:
        yield keys, space


def _is_text(space: spaces.Space) -> bool:
    return space.dtype is not None and np.dtype(space.dtype).kind in "US"


def _is_flattenable(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a space of the user's own
        return False

"""What an on-policy script has in the replay's place."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from frugalrl import serialize


class Rollout:
    """Fills a row at a time, so that a run can stop and go on at any step.

    `columns` is any tree of specs, such as a named tuple. A batch is that tree of arrays, each
    [num_steps, num_envs, ...].
    """

    def __init__(self, columns: Any, *, num_steps: int, num_envs: int) -> None:
        self._specs = jax.tree.leaves(columns)
        self._structure: Any = jax.tree.structure(columns)
        self._size = (num_steps, num_envs)
        self._row = 0

    def add_steps(self, steps: Any) -> None:
        """Add one step of each environment, as a tree like `columns`."""
        if self._row == self._size[0]:
            raise ValueError("the rollout is full: take it with batches() before adding more")
        for column, values in zip(self._arrays, self._structure.flatten_up_to(steps), strict=True):
            column[self._row] = values
        self._row += 1

    def batches(self) -> Iterator[Any]:
        """The whole rollout if it is full, and else nothing. The next then begins."""
        if self._row == self._size[0]:
            batch, self._row = self._structure.unflatten(self._arrays), 0
            del self._arrays  # a device may still be reading these
            yield batch

    def example_batch(self) -> Any:
        """The shapes and types of a batch. It takes no memory."""
        shapes = [jax.ShapeDtypeStruct((*self._size, *x.shape), x.dtype) for x in self._specs]
        return self._structure.unflatten(shapes)

    def save(self, path: Path) -> None:
        serialize.save_tree(path, self._content())

    def load(self, path: Path) -> None:
        saved = serialize.load_tree(path, self._content())
        self._arrays, self._row = jax.tree.leaves(saved["columns"]), saved["row"]

    @functools.cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.zeros((*self._size, *spec.shape), spec.dtype) for spec in self._specs]

    def _content(self) -> dict[str, Any]:
        return {"columns": self._structure.unflatten(self._arrays), "row": self._row}

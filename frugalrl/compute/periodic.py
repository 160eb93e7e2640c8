"""Work that only every few updates do, such as a delayed step of the actor.

A GPU would have to stop at a `cond`, to tell the host which way to go. So where a call holds whole
periods of updates, `jit_update` compiles each place in the period by itself, with no branch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax

StateT = TypeVar("StateT")

# The place in its call of the update that is being traced, if that is known; the periods so far.
_tracing: ContextVar[tuple[int | None, set[int]]] = ContextVar("tracing")


def every(period: int, updates: Any, function: Callable[[StateT], StateT], state: StateT) -> StateT:
    """`function(state)` if `updates`, the number of earlier ones, is a multiple of `period`."""
    place, periods = _tracing.get((None, set()))
    periods.add(period)
    if place is None and period > 1:
        return jax.lax.cond(updates % period == 0, function, lambda same: same, state)
    return state if (place or 0) % period else function(state)


@contextmanager
def at_place(place: int | None, periods: set[int]) -> Iterator[None]:
    """`every` adds its periods to that set."""
    before = _tracing.set((place, periods))
    try:
        yield
    finally:
        _tracing.reset(before)

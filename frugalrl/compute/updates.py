"""The jitted update: several in one call, in the memory of the state before."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from frugalrl.compute import periodic
from frugalrl.compute.convolution import has_slow_convolution
from frugalrl.flags import OffPolicyArgs
from frugalrl.logs.timing import timed

_LARGE_BYTES = 2**19  # an array this large is worth a transfer of its own, which is timed
_LONGEST_PERIOD = 8  # of updates that are compiled one by one

# For each kind of state, the arrays of the last one that an update returned, by their ids. Only
# those are given up to the next update: the script may hold on to any other.
_returned: dict[type, dict[int, jax.Array]] = {}


class Update:
    """See `jit_update`."""

    def __init__(self, function: Callable[..., Any], donate: bool) -> None:
        functools.update_wrapper(self, function)
        self.count = 0  # of updates so far
        self._donates = donate

        def update(args: Any, state: Any, batch: Any, *rest: Any) -> Any:
            return _repeat(function, args, state, batch, *rest)

        update.__name__ = function.__name__  # for profiles and the compilation cache
        self._signature = inspect.signature(function)
        self.jitted = jax.jit(update, static_argnums=0, donate_argnums=1 if donate else ())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords:
            bound = self._signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            arguments = bound.args
        args, state, batch, *rest = arguments
        with timed("transfer"):
            batch = jax.tree.map(_sent_if_large, batch)
        with timed("updates"):
            if self._donates:
                state = _free_to_donate(state, kept=rest)
            result = self.jitted(args, state, batch, *rest)
            if self._donates:
                new_state = result[0] if type(result) is tuple else result
                _returned[type(state)] = {id(x): x for x in jax.tree.leaves(new_state)}
        self.count += _repeats(args)
        return result

    def lower(self, args: Any, state: Any, batch: Any) -> jax.stages.Lowered | None:
        """For the memory plan. None if it takes more than these and numbers."""
        more = list(self._signature.parameters.values())[3:]
        if not all(parameter.annotation in (int, float) for parameter in more):
            return None
        return self.jitted.lower(args, state, batch, *[p.annotation() for p in more])


def jit_update(function: Callable[..., Any] | None = None, *, donate: bool = True) -> Any:
    """Jit `update(args, state, batch, ...)`, which returns the new state, and any results after it.

    With --updates-per-call it runs that many times in one call, each time on the next rows of the
    batch. Results for each row are joined again, and single numbers averaged. With `donate`, the
    new state takes the memory of the old one, which can no longer be read.
    """
    if function is None:
        return functools.partial(Update, donate=donate)
    return Update(function, donate)


def lasting(value: Any) -> Any:
    """The value, or a copy if it is a part of the state, which the next update would take."""
    is_of_state = any(id(value) in arrays for arrays in _returned.values())
    return _copy(value) if is_of_state else value


def _repeats(args: Any) -> int:
    return args.updates_per_call if isinstance(args, OffPolicyArgs) else 1


def _repeat(function: Callable[..., Any], args: Any, state: Any, batch: Any, *rest: Any) -> Any:
    if (count := _repeats(args)) == 1:
        return function(args, state, batch, *rest)
    has_results, periods = False, set[int]()

    @functools.partial(jax.jit, static_argnums=2)  # so that it is traced once
    def once(state: Any, rows: Any, place: int | None) -> tuple[Any, Any]:
        nonlocal has_results
        with periodic.at_place(place, periods):
            result = function(args, state, rows, *rest)
        has_results = type(result) is tuple
        return (result[0], result[1:]) if has_results else (result, ())

    def in_a_row(state: Any, batches: Any, places: Sequence[int | None]) -> tuple[Any, Any]:
        each = []
        for number, place in enumerate(places):
            state, results = once(state, jax.tree.map(itemgetter(number), batches), place)
            each.append(results)
        return state, jax.tree.map(lambda *values: jnp.stack(values), *each)

    batches = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
    program = once.trace(state, jax.tree.map(itemgetter(0), batches), None).jaxpr
    is_cpu, period = jax.default_backend() == "cpu", math.lcm(*periods)
    if is_cpu and has_slow_convolution(program):  # slow inside a scan
        state, results = in_a_row(state, batches, [None] * count)
    elif not is_cpu and 1 < period <= _LONGEST_PERIOD and count % period == 0:
        batches = jax.tree.map(lambda x: x.reshape(-1, period, *x.shape[1:]), batches)
        one_period = functools.partial(in_a_row, places=range(period))
        state, results = jax.lax.scan(one_period, state, batches)
        results = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)
    else:
        state, results = jax.lax.scan(lambda state, rows: once(state, rows, None), state, batches)
    joined = jax.tree.map(
        lambda x: x.mean() if x.ndim == 1 else x.reshape(-1, *x.shape[2:]), results
    )
    return (state, *joined) if has_results else state


def _sent_if_large(array: Any) -> Any:
    is_large = isinstance(array, np.ndarray) and array.nbytes >= _LARGE_BYTES
    return jax.device_put(array) if is_large else array


def _free_to_donate(state: Any, kept: Any) -> Any:
    """The state, with a copy of each array that something else may still use."""
    leaves, structure = jax.tree.flatten(state)
    free = _returned.get(type(state), {}).keys() - map(id, jax.tree.leaves(kept))
    if len(free) == len(leaves) and free == set(map(id, leaves)):
        return state
    for index, leaf in enumerate(leaves):
        if id(leaf) in free:
            free.remove(id(leaf))  # a second use, as in target weights that share it, gets a copy
        elif isinstance(leaf, jax.Array):
            leaves[index] = _copy(leaf)
    return jax.tree.unflatten(structure, leaves)


def _copy(array: jax.Array) -> jax.Array:
    return jax.device_put(array, may_alias=False)

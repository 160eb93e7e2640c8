"""The jitted update, `every` for work that only some updates do, and a `Conv` that suits both.

An update is a pure function, which also runs under `vmap`, `scan` and `jax.disable_jit`. It keeps
nothing between calls: the run that is open does the counting, through `Calls`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import Any, Self, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental.xla_metadata import set_xla_metadata

from frugalrl import devices
from frugalrl.args import OffPolicyArgs
from frugalrl.timing import timed

_LARGE_BYTES = 2**19  # an array this large is worth a transfer of its own, which is timed
_LONGEST_PERIOD = 8  # of updates that are compiled one by one


class Calls:
    """A run's watch over the updates that its script calls from the host, in this block."""

    def __init__(self, counted: "Update") -> None:
        self.counted, self.updates = counted, 0
        self.before_each: Callable[..., None] | None = None  # (update, *its arguments)
        # For each kind of state, the arrays of the last one that an update returned, by their ids.
        # Only those are given up to the next update: the script may hold on to any other.
        self.returned: dict[type, dict[int, jax.Array]] = {}

    def __enter__(self) -> Self:
        _watching.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watching.remove(self)
        self.returned.clear()

    def lasting(self, value: Any) -> Any:
        """The value, or a copy if it is a part of the state, which the next update would take."""
        is_of_state = any(id(value) in arrays for arrays in self.returned.values())
        return _copy(value) if is_of_state else value


_watching: list[Calls] = []  # for all threads, as a script may learn in one of its own


class Update:
    """See `jit_update`."""

    def __init__(self, function: Callable[..., Any], donate: bool) -> None:
        functools.update_wrapper(self, function)

        def update(args: Any, state: Any, *inputs: Any) -> Any:
            inputs = tuple(x.unpacked() if isinstance(x, _Packed) else x for x in inputs)
            if (count := self._repeats(args, inputs)) == 1:
                return function(args, state, *inputs)
            return _repeat(function, count, args, state, *inputs)

        update.__name__ = function.__name__  # for profiles and the compilation cache
        self._signature, self._donates, self.pure = inspect.signature(function), donate, update
        self._function, self.is_an_algorithms = function, False
        self.jitted = jax.jit(
            update,
            static_argnums=0,
            donate_argnums=1 if donate else (),
            compiler_options=devices.fast_convolutions(),
        )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords:
            bound = self._signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            arguments = bound.args
        args, state, *inputs = arguments
        if jax.config.values["jax_disable_jit"]:
            state, inputs = as_jax_arrays((state, inputs))
        kinds = set(map(type, jax.tree.leaves((state, inputs))))
        if any(issubclass(kind, jax.core.Tracer) for kind in kinds):
            return self.pure(args, state, *inputs)

        calls = _watching[-1] if _watching else Calls(self)
        with timed("transfer"):
            inputs[:1] = jax.tree.map(_sent_if_large, inputs[:1])
            to_send = [*map(_packed_for_an_accelerator, inputs[:1]), *inputs[1:]]
        with timed("updates"):
            if calls.before_each:
                calls.before_each(self, args, state, *inputs)
            if self._donates:
                state = _free_to_donate(state, calls.returned.get(type(state), {}), inputs[1:])
            result = self.jitted(args, state, *to_send)
            if self._donates:
                new_state = result[0] if type(result) is tuple else result
                calls.returned[type(state)] = {id(x): x for x in jax.tree.leaves(new_state)}
        if calls.counted is self:
            calls.updates += self._repeats(args, inputs)
        return result

    def first_of_call(self, args: Any, state: Any, *inputs: Any) -> Any:
        """Only the first update of such a call, in which all the work under `every` is due."""
        if (count := self._repeats(args, inputs)) > 1:
            inputs = (jax.tree.map(lambda x: x[: len(x) // count], inputs[0]), *inputs[1:])
        with at_place(0, set()):
            return self._function(args, state, *inputs)

    def lower(self, args: Any, state: Any, batch: Any) -> jax.stages.Lowered | None:
        """For the memory plan. None if it takes more than these and numbers, or jit is off."""
        more = list(self._signature.parameters.values())[3:]
        takes_numbers = all(parameter.annotation in (int, float) for parameter in more)
        if not takes_numbers or jax.config.values["jax_disable_jit"]:
            return None
        batch = _packed_for_an_accelerator(batch)
        return self.jitted.lower(args, state, batch, *[p.annotation() for p in more])

    def _repeats(self, args: Any, inputs: Sequence[Any]) -> int:
        """Any function but the algorithm's update runs once, unless it gets a call's batch."""
        count = args.updates_per_call if isinstance(args, OffPolicyArgs) else 1
        if self.is_an_algorithms or count == 1:
            return count
        rows = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(inputs[:1])}
        return count if rows == {(count * getattr(args, "batch_size", math.nan),)} else 1


def jit_update(function: Callable[..., Any] | None = None, *, donate: bool = True) -> Any:
    """Jit `update(args, state, batch, ...)`, which returns the new state, and any results after it.

    With --updates-per-call it runs that many times in one call, each time on the next rows of the
    batch. Results for each row are joined again, and single numbers averaged. A function that is
    not the `Algorithm`'s update does so only if it is given such a batch, and else runs once. With
    `donate`, the new state takes the memory of the old one, which can no longer be read.
    """
    if function is None:
        return functools.partial(Update, donate=donate)
    return Update(function, donate)


def as_jax_arrays(tree: Any) -> Any:
    """Jit does this to NumPy's arrays and Python's numbers, which have other methods."""
    return jax.tree.map(jnp.asarray, tree)


def _repeat(
    function: Callable[..., Any], count: int, args: Any, state: Any, batch: Any, *rest: Any
) -> Any:
    has_results, periods = False, set[int]()

    @functools.partial(jax.jit, static_argnums=2)  # so that it is traced once
    def once(state: Any, rows: Any, place: int | None) -> tuple[Any, Any]:
        nonlocal has_results
        with at_place(place, periods):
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
    is_eager = jax.config.values["jax_disable_jit"]
    program = is_eager or once.trace(state, jax.tree.map(itemgetter(0), batches), None).jaxpr
    is_cpu, period = jax.default_backend() == "cpu", math.lcm(*periods)
    if is_eager or (is_cpu and has_slow_convolution(program)):  # which a scan would slow down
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


class _Packed(struct.PyTreeNode):
    """A batch whose small arrays are in one, as each upload has a cost whatever its size."""

    words: Any  # uint32
    others: list[Any]  # the leaves, with None for each that is in `words`
    structure: Any = struct.field(pytree_node=False)
    types: tuple[Any, ...] = struct.field(pytree_node=False)  # the shapes and dtypes in `words`

    def unpacked(self) -> Any:
        ends = np.cumsum([math.prod(shape) for shape, _ in self.types])
        arrays = (
            words.view(dtype).reshape(shape)
            for words, (shape, dtype) in zip(
                jnp.split(self.words, ends[:-1]), self.types, strict=True
            )
        )
        return self.structure.unflatten(next(arrays) if x is None else x for x in self.others)


def _packed_for_an_accelerator(batch: Any) -> Any:
    if jax.default_backend() == "cpu":  # which uploads nothing
        return batch
    leaves, structure = jax.tree.flatten(batch)
    small = [_on_host(leaf) for leaf in leaves if _is_packable(leaf)]
    if len(small) < 2:
        return batch
    others = [None if _is_packable(leaf) else leaf for leaf in leaves]
    words = np.concatenate([array.ravel().view(np.uint32) for array in small])
    return _Packed(words, others, structure, tuple((x.shape, x.dtype) for x in small))


def _is_packable(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray | jax.ShapeDtypeStruct):
        return False
    is_small = leaf.size * leaf.dtype.itemsize < _LARGE_BYTES
    return is_small and jax.dtypes.canonicalize_dtype(leaf.dtype).itemsize == 4


def _on_host(leaf: Any) -> np.ndarray:
    """With the type that jit would give it. The memory plan has mere shapes."""
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return np.asarray(leaf, dtype) if isinstance(leaf, np.ndarray) else np.zeros(leaf.shape, dtype)


def _free_to_donate(state: Any, returned: dict[int, jax.Array], kept: Any) -> Any:
    """The state, with a copy of each array that something else may still use."""
    leaves, structure = jax.tree.flatten(state)
    free = returned.keys() - map(id, jax.tree.leaves(kept))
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


# A GPU would have to stop at a `cond`, to tell the host which way to go. So where a call holds
# whole periods of updates, `_repeat` compiles each place in the period by itself, with no branch.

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


# On a CPU, XLA has a fast convolution for one order of axes. It reorders others, such as JAX's
# gradients, only outside `scan`, `cond` and `while_loop`, and inside them takes over ten times as
# long. So `Conv` has its gradients written out in that order.

_FAST_AXES = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))  # NHWC, HWIO
_convolve = partial(jax.lax.conv_general_dilated, dimension_numbers=_FAST_AXES)


def has_slow_convolution(program: Any) -> bool:
    """Whether this jaxpr has one with another order of axes."""
    for equation in program.eqns:
        params = equation.params
        if equation.primitive.name == "conv_general_dilated":
            if params["dimension_numbers"] != _FAST_AXES:
                return True
            continue
        inner = [*params.values(), *params.get("branches", ())]
        if any(has_slow_convolution(part) for part in inner if hasattr(part, "eqns")):
            return True
    return False


def _general(x: Any, kernel: Any, strides: Any, padding: Any, **options: Any) -> Any:
    dilations = {*options["lhs_dilation"], *options["rhs_dilation"]}
    is_plain = x.ndim == 4 and dilations == {1} and options["feature_group_count"] == 1
    if not is_plain or options["precision"] or jax.default_backend() != "cpu":
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    height, width, channels, features = kernel.shape
    # XLA's convolution takes three times as long where a window's row fills no whole register.
    has_narrow_tiles = tuple(strides) == (height, width) and width > 1 and width * channels % 8
    if has_narrow_tiles and not jax.config.values["jax_disable_jit"]:  # ONNX keeps a convolution
        padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
        with set_xla_metadata(inlineable="false"):  # fused with what makes x, it is not vectorised
            tiles = _tiles(padded, height, width)
        return tiles @ kernel.reshape(-1, features)
    return _plain(x, kernel, tuple(strides), tuple(map(tuple, padding)))


@partial(jax.jit, static_argnums=(1, 2))
def _tiles(x: jax.Array, height: int, width: int) -> jax.Array:
    """As [batch, rows, columns, the numbers of a tile]. Pixels past the last tile are left out."""
    rows, columns = x.shape[1] // height, x.shape[2] // width
    x = x[:, : rows * height, : columns * width].reshape(len(x), rows, height, columns, -1)
    return x.swapaxes(2, 3).reshape(len(x), rows, columns, -1)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _plain(x: Any, kernel: Any, strides: Any, padding: Any) -> Any:
    return _convolve(x, kernel, strides, padding)


def _forward(x: Any, kernel: Any, strides: Any, padding: Any) -> Any:
    return _convolve(x, kernel, strides, padding), (x, kernel)


def _backward(strides: Any, padding: Any, inputs: Any, grad: Any) -> Any:
    x, kernel = inputs
    sides, window = np.array(x.shape[1:3]), np.array(kernel.shape[:2])
    before = np.array(padding)[:, 0]
    reach = (np.array(grad.shape[1:3]) - 1) * strides + window  # of all windows together
    after = reach - before - sides  # below 0 where the last pixels are not reached

    if strides == kernel.shape[:2]:
        # Each pixel is in one window. A dilated convolution would multiply mostly zeros.
        tiles = jnp.einsum("nrco,hwio->nrhcwi", grad, kernel)  # r and c count the windows
        padded_grad = tiles.reshape(len(x), *reach, x.shape[3])
        unpadding = [(0, 0, 0), (-before[0], -after[0], 0), (-before[1], -after[1], 0), (0, 0, 0)]
        x_grad = jax.lax.pad(padded_grad, tiles.dtype.type(0), unpadding)
    else:
        flipped = kernel[::-1, ::-1].swapaxes(2, 3)
        margins = np.transpose([window - 1 - before, window - 1 - after]).tolist()
        x_grad = _convolve(grad, flipped, (1, 1), margins, lhs_dilation=strides)

    by_channel, as_kernel = x.transpose(3, 1, 2, 0), grad.transpose(1, 2, 0, 3)
    margins = np.transpose([before, after]).tolist()
    kernel_grad = _convolve(by_channel, as_kernel, (1, 1), margins, rhs_dilation=strides)
    return x_grad, kernel_grad.transpose(1, 2, 0, 3)


_plain.defvjp(_forward, _backward)
Conv = partial(nn.Conv, conv_general_dilated=_general)

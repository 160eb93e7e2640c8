"""A convolution whose gradient stays fast inside `scan`, `cond` and `while_loop` on a CPU.

XLA has a fast kernel for one order of axes. It reorders other convolutions, such as JAX's
gradients, only outside those blocks, and inside them takes over ten times as long. So the
gradients are written out here, in that order.
"""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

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
    return _plain(x, kernel, tuple(strides), tuple(map(tuple, padding)))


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

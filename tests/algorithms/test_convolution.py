import flax.linen as nn
import jax
import numpy as np
import pytest

import frugalrl
from frugalrl.update import has_slow_convolution


@pytest.mark.parametrize(
    "settings",
    [
        dict(kernel_size=(3, 3)),
        dict(kernel_size=(8, 8), strides=4),
        dict(kernel_size=(4, 3), strides=(3, 2), padding="VALID"),
        dict(kernel_size=(2, 2), strides=3, padding=2),
        dict(kernel_size=(5, 5), strides=5),
        dict(kernel_size=(3, 4), strides=(3, 4), padding="VALID"),
        dict(kernel_size=(3, 8), strides=(3, 8)),
        dict(kernel_size=(1, 1)),
    ],
)
def test_it_has_the_values_and_gradients_of_flaxs_in_the_fast_order_of_axes(settings):
    x = np.random.default_rng(0).standard_normal((2, 11, 14, 3), np.float32)
    theirs, ours = nn.Conv(5, **settings), frugalrl.Conv(5, **settings)
    params = theirs.init(jax.random.key(0), x)

    def gradients(layer):
        return jax.jit(jax.value_and_grad(lambda *a: jax.numpy.sin(layer.apply(*a)).sum(), (0, 1)))

    found, expected = (jax.tree.leaves(gradients(layer)(params, x)) for layer in (ours, theirs))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)
    assert has_slow_convolution(gradients(theirs).trace(params, x).jaxpr)
    assert not has_slow_convolution(gradients(ours).trace(params, x).jaxpr)

"""The convolution and the max-pool for CPUs equal Flax's, with their gradients."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from oribi.networks import Conv, max_pool


def random_window(seed):
    rng = np.random.default_rng(seed)
    size, stride = int(rng.integers(1, 9)), int(rng.integers(1, 6))
    images = rng.normal(size=(2, *rng.integers(size, 24, 2), 3)).astype(np.float32)
    return images, size, stride, ["VALID", "SAME"][seed % 2]


def value_and_gradients(function, *inputs):
    def both(*inputs):
        return function(*inputs), jax.grad(lambda inputs: jnp.sin(function(*inputs)).sum())(inputs)

    return jax.tree.leaves(jax.jit(both)(*inputs))


@pytest.mark.parametrize("seed", range(8))
def test_the_fast_convolution_is_flaxs_with_the_same_parameters(seed):
    images, size, stride, padding = random_window(seed)
    ours, flaxs = Conv(5, size, stride, padding), nn.Conv(5, (size, size), stride, padding)
    shapes, rng = jax.eval_shape(flaxs.init, jax.random.key(0), images), np.random.default_rng(seed)
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / size), shapes)
    for pair in zip(*(value_and_gradients(layer.apply, params, images) for layer in (ours, flaxs)), strict=True):
        assert_allclose(*pair, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_max_pool_is_flaxs(seed):
    images, size, stride, padding = random_window(seed)
    ours = value_and_gradients(lambda x: max_pool(x, size, stride, padding), images)
    flaxs = value_and_gradients(lambda x: nn.max_pool(x, (size, size), (stride, stride), padding), images)
    for pair in zip(ours, flaxs, strict=True):
        assert_allclose(*pair, rtol=1e-5, atol=1e-5)

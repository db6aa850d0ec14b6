"""Convolution and pooling in the form that is fastest on the device at hand, with the same parameters on each."""

from typing import Any, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

Padding = Literal["VALID", "SAME"]


class Conv(nn.Module):
    """A square `flax.linen.Conv` over `[N, H, W, C]`, with a gradient that is several times faster on a CPU."""

    features: int
    kernel_size: int
    stride: int = 1
    padding: Padding = "VALID"
    kernel_init: Any = nn.initializers.he_normal()
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        chex.assert_rank(images, 4)
        shape = (self.kernel_size, self.kernel_size, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        convolve = convolve_as_matmul if jax.default_backend() == "cpu" else convolve_natively
        return convolve(images.astype(self.dtype), kernel, self.stride, self.padding) + bias[None, None, None]


def convolve_natively(images: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (stride, stride), padding, dimension_numbers=layout)


def convolve_as_matmul(images: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """Folds the stride into the channels, lays shifted copies side by side and multiplies once."""
    size, _, channels, features = kernel.shape
    reach = -(-size // stride)
    images, (height, width) = _pad_to_whole_strides(images, size, stride, padding, 0.0)
    blocks = images.reshape(len(images), height + reach - 1, stride, width + reach - 1, stride * channels)
    blocks = blocks.swapaxes(2, 3).reshape(len(images), height + reach - 1, width + reach - 1, -1)
    shifted = [blocks[:, i : i + height, j : j + width] for i in range(reach) for j in range(reach)]
    spare = (0, reach * stride - size)
    kernel = jnp.pad(kernel, (spare, spare, (0, 0), (0, 0))).reshape(reach, stride, reach, stride, channels, features)
    weights = kernel.swapaxes(1, 2).reshape(-1, features)
    patches = jnp.concatenate(shifted, axis=-1).reshape(-1, len(weights))
    return (patches @ weights).reshape(len(images), height, width, features)


def max_pool(images: jax.Array, size: int, stride: int, padding: Padding = "SAME") -> jax.Array:
    """`flax.linen.max_pool` over `[N, H, W, C]` with a square window."""
    chex.assert_rank(images, 4)
    return nn.max_pool(images, (size, size), (stride, stride), padding)


def _pad_to_whole_strides(
    images: jax.Array, size: int, stride: int, padding: Padding, fill: float
) -> tuple[jax.Array, list[int]]:
    """Pads or crops so that whole strides cover every window. Also returns the output's height and width."""
    sides = images.shape[1:3]
    edges, outputs = [], []
    wanted = jax.lax.padtype_to_pads(sides, (size, size), (stride, stride), padding)
    for side, (before, after) in zip(sides, wanted, strict=True):
        outputs.append((side + before + after - size) // stride + 1)
        edges.append((before, (outputs[-1] - 1 - (-size // stride)) * stride - side - before, 0))
    if min(outputs) < 1:
        raise ValueError(f"a kernel of {size} does not fit an image of {sides[0]}x{sides[1]}")
    return jax.lax.pad(images, jnp.array(fill, images.dtype), [(0, 0, 0), *edges, (0, 0, 0)]), outputs

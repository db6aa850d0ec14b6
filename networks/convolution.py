"""Convolution and max-pooling, each in the form that is fastest on the present device, with Flax's parameters."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

Padding = Literal["VALID", "SAME"]
_FOR_ANY_DEVICE = contextvars.ContextVar("for_any_device", default=False)


@contextlib.contextmanager
def for_any_device() -> Iterator[None]:
    """A block in which `Conv` and `max_pool` are traced as XLA's own operations, for other runtimes to make fast."""
    token = _FOR_ANY_DEVICE.set(True)
    try:
        yield
    finally:
        _FOR_ANY_DEVICE.reset(token)


class Conv(nn.Module):
    """A square `flax.linen.Conv` over `[N, H, W, C]`, with a gradient that is several times faster on a CPU.

    Attributes:
        features: channels of the output.
        kernel_size: height and width of the kernel.
        stride: the step between windows, along both axes.
        padding: "VALID" for none, or "SAME".
        kernel_init: a Flax initialiser for the kernel.
        dtype: the type to compute in. The parameters stay float32.
    """

    features: int
    kernel_size: int
    stride: int = 1
    padding: Padding = "VALID"
    kernel_init: Any = nn.initializers.he_normal()
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """From images `[N, H, W, C]` to `[N, H', W', features]`."""
        chex.assert_rank(images, 4)
        shape = (self.kernel_size, self.kernel_size, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        is_for_this_cpu = jax.default_backend() == "cpu" and not _FOR_ANY_DEVICE.get()
        convolve = convolve_as_matmul if is_for_this_cpu else convolve_natively
        outputs = convolve(images.astype(self.dtype), kernel, self.stride, self.padding)
        # The bias's gradient is a sum over all pixels, most of which an accumulator in bfloat16 would round away.
        wide = jnp.promote_types(self.dtype, jnp.float32)
        return (outputs.astype(wide) + bias.astype(wide)[None, None, None]).astype(self.dtype)


def convolve_natively(images: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """XLA's own convolution, which is the fastest on an accelerator."""
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (stride, stride), padding, dimension_numbers=layout)


def convolve_as_matmul(images: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """A convolution as one matrix product.

    Each block of `stride` x `stride` pixels becomes one pixel with more channels, which leaves a kernel of stride 1
    that reaches over a few blocks. Along each axis, its offsets are served either by laying shifted inputs side by
    side before the product, or by adding shifted outputs after it. Whichever moves less memory is taken.
    """
    size, _, channels, features = kernel.shape
    count, reach, depth = len(images), math.ceil(size / stride), stride * stride * channels
    images, (height, width) = _pad_to_whole_strides(images, size, stride, padding, 0.0)
    blocks = images.reshape(count, height + reach - 1, stride, width + reach - 1, stride, channels).swapaxes(2, 3)
    blocks = _reshape_unfused(blocks, (count, height + reach - 1, width + reach - 1, depth))
    spare = (0, reach * stride - size)
    kernel = jnp.pad(kernel, (spare, spare, (0, 0), (0, 0)))
    kernel = kernel.reshape(reach, stride, reach, stride, channels, features).swapaxes(1, 2)

    def traffic(input_shifts: tuple[int, int]) -> float:
        copies = math.prod(input_shifts)
        return 2 * depth * copies + features * reach**2 / copies  # XLA writes each shifted input twice.

    rows, columns = min([(1, 1), (1, reach), (reach, reach)], key=traffic)
    output_rows, output_columns = reach // rows, reach // columns
    tall, wide = height + reach - rows, width + reach - columns
    inputs = jnp.concatenate([blocks[:, i : i + tall, j : j + wide] for i, j in np.ndindex(rows, columns)], axis=-1)
    # The matrix has a row for each input shift and channel, and a column for each output shift and feature.
    matrix = kernel.reshape(output_rows, rows, output_columns, columns, depth, features)
    matrix = matrix.transpose(1, 3, 4, 0, 2, 5).reshape(inputs.shape[-1], -1)
    outputs = (inputs.reshape(-1, len(matrix)) @ matrix).reshape(count, tall, wide, -1)
    shifted = [
        outputs[:, i : i + height, j : j + width, n * features : (n + 1) * features]
        for n, (i, j) in enumerate(np.ndindex(output_rows, output_columns))
    ]
    return functools.reduce(jnp.add, shifted)


def _reshape_unfused(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A reshape that XLA does not fuse into the loop that computes `x`, which could then not be vectorised.

    An optimisation barrier would not do, since the CPU compiler of jax 0.10 drops those before it fuses.
    """
    with set_xla_metadata(inlineable="false"):
        return jax.jit(jnp.reshape, static_argnums=1)(x, shape)


def max_pool(images: jax.Array, size: int, stride: int, padding: Padding = "SAME") -> jax.Array:
    """`flax.linen.max_pool` with a square window. Its gradient needs no scatter, on any device.

    Args:
        images: `[N, H, W, C]`.
        size: height and width of the window.
        stride: the step between windows, along both axes.
        padding: "VALID" for none, or "SAME".

    Returns:
        `[N, H', W', C]`.
    """
    chex.assert_rank(images, 4)
    if _FOR_ANY_DEVICE.get():
        return nn.max_pool(images, (size, size), (stride, stride), padding)
    images, (height, width) = _pad_to_whole_strides(images, size, stride, padding, -np.inf)
    images = _pool_axis(images, 1, height, size, stride)
    return _pool_axis(images, 2, width, size, stride)


def _pool_axis(images: jax.Array, axis: int, length: int, size: int, stride: int) -> jax.Array:
    """The maximum over each of `length` windows along one axis, from one slice for each offset in the window."""
    blocks = images.reshape(*images.shape[:axis], -1, stride, *images.shape[axis + 1 :])
    earlier_axes = (slice(None),) * axis
    offsets = [divmod(offset, stride) for offset in range(size)]
    shifted = [blocks[(*earlier_axes, slice(block, block + length), phase)] for block, phase in offsets]
    # Unlike `jnp.maximum`, this gives a tie's whole gradient to the first, as Flax does.
    return functools.reduce(lambda a, b: jnp.where(a >= b, a, b), shifted)


def _pad_to_whole_strides(
    images: jax.Array, size: int, stride: int, padding: Padding, fill: float
) -> tuple[jax.Array, list[int]]:
    """Pads or crops so that whole strides cover every window. Also returns the output's height and width."""
    sides = images.shape[1:3]
    edges, outputs = [], []
    wanted = jax.lax.padtype_to_pads(sides, (size, size), (stride, stride), padding)
    for side, (before, after) in zip(sides, wanted, strict=True):
        windows = (side + before + after - size) // stride + 1
        padded_side = (windows - 1 + math.ceil(size / stride)) * stride
        outputs.append(windows)
        edges.append((before, padded_side - side - before, 0))
    if min(outputs) < 1:
        raise ValueError(f"a kernel of {size} does not fit an image of {sides[0]}x{sides[1]}")
    return jax.lax.pad(images, jnp.array(fill, images.dtype), [(0, 0, 0), *edges, (0, 0, 0)]), outputs

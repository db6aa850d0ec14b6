"""Observations that stay on the devices that acted on them, until they go straight to those that learn from them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.steps import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Stands for an array `[T + 1, B, ...]`, in blocks `[1, T + 1, size, ...]` that may lie on different devices.

    It can be indexed and concatenated along its unrolls, by whole blocks. That moves nothing and compiles nothing.
    """

    arrays: tuple[Array, ...]

    def __getitem__(self, index: tuple[slice, Any]) -> "Blocks":
        size = self.arrays[0].shape[2]
        unrolls = np.arange(len(self.arrays) * size)[index[1]].reshape(-1, size)
        assert (unrolls % size == np.arange(size)[None]).all(), "a block cannot be cut"
        return Blocks(tuple(self.arrays[first // size] for first in unrolls[:, 0]))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> "Blocks":
        if function is not np.concatenate:
            return NotImplemented
        return Blocks(tuple(array for part in args[0] for array in part.arrays))


def cut_blocks(array: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """The `arrays` of the `Blocks` for an array `[T + 1, B, ...]`."""
    return tuple(jnp.split(array[None], array.shape[1] // size, axis=2))

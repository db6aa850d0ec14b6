"""Replay's frames in the memory of the learner's devices."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oribi.agents.replay.frame_store import Frames

_ROWS_PER_CALL = 512  # One size compiles once.


class DeviceFrames(Frames):
    """Each device holds a strip of every frame's pixels. So all fill evenly, whichever sequences are drawn."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype, devices: list[Any]) -> None:
        mesh = Mesh(np.array(devices), ("strips",))
        self._in_strips = NamedSharding(mesh, PartitionSpec(None, "strips"))
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._shape, self._width = shape, len(devices) * math.ceil(shape[1] / len(devices))
        self._strips = jax.jit(lambda: jnp.zeros((shape[0], self._width), dtype), out_shardings=self._in_strips)()

    def write(self, rows: np.ndarray, frames: np.ndarray) -> None:
        for start in range(0, len(rows), _ROWS_PER_CALL):
            some_rows, some_frames = rows[start : start + _ROWS_PER_CALL], frames[start : start + _ROWS_PER_CALL]
            spare = _ROWS_PER_CALL - len(some_rows)
            some_rows = np.pad(some_rows, (0, spare), constant_values=self._shape[0])  # A row out of range is dropped.
            some_frames = np.pad(some_frames, ((0, spare), (0, self._width - self._shape[1])))
            self._strips = _write(self._strips, self._put(some_rows), jax.device_put(some_frames, self._in_strips))

    def read(self, rows: np.ndarray) -> Any:
        """They stay in strips on the devices, and may end in a few pixels of padding."""
        return _read(self._strips, self._put(rows))

    def get_state(self) -> np.ndarray:
        frames = np.empty(self._shape, self._strips.dtype)
        for start in range(0, len(frames), _ROWS_PER_CALL):
            piece = frames[start : start + _ROWS_PER_CALL]
            piece[:] = jax.device_get(self.read(start + np.arange(_ROWS_PER_CALL)))[: len(piece), : self._shape[1]]
        return frames

    def set_state(self, frames: np.ndarray) -> None:
        self.write(np.arange(len(frames)), frames)

    def _put(self, rows: np.ndarray) -> jax.Array:
        return jax.device_put(rows.astype(np.int32), self._replicated)


@functools.partial(jax.jit, donate_argnums=0)
def _write(strips: jax.Array, rows: jax.Array, frames: jax.Array) -> jax.Array:
    return strips.at[rows].set(frames, mode="drop")


@jax.jit
def _read(strips: jax.Array, rows: jax.Array) -> jax.Array:
    return strips.take(rows, axis=0, mode="clip")

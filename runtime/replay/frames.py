"""Replay's frames in the memory of the learner's devices.

Replayed stacks of frames: each frame goes to the learner's device once, and the stacks are put together there.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oribi.agents import Agent
from oribi.runtime import trajectories
from oribi.runtime.devices import Layout, LearnerDevices, share_size
from oribi.runtime.learn import WholeBatch
from oribi.runtime.replay.buffer import Frames, ReplaySizes
from oribi.runtime.trajectories import Blocks
from oribi.types import Array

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


_MEMORY_FOR_REPLAY = 0.5  # of each device's
_SPARE_SHARE = 1 / 16  # room for the whole stacks that begin episodes


class Packed(NamedTuple):
    """The observations of a batch."""

    frames: Array  # [devices, room, pixels]
    stacks: Array  # [devices, T + 1, share, frames]: indices into that device's frames


class Stacker:
    """It keeps the frames in the devices' memory if they fit, and else in the host's."""

    def __init__(self, agent: Agent, sizes: ReplaySizes, layout: Layout) -> None:
        assert sizes.stack
        self._leaf, self._sizes, self._local = sizes.stack, sizes, layout.placement.learner
        self._sharded = LearnerDevices(layout.placement, jit=True).sharded
        at_once, (_, minibatches) = sizes.replay.batches_at_once, agent.passes()
        self.share = share_size(layout.batch_size * at_once, len(self._local), minibatches * at_once)
        depth, steps = self._leaf.frames, sizes.sequence_steps
        # Each size is compiled once. The second serves even if every step began an episode.
        usual, most = int(self.share * (steps + depth - 1) * (1 + _SPARE_SHARE)) + 2 * depth, self.share * steps * depth
        self._rooms = min(usual, most), most
        memory = layout.placement.platform.device_memory or 0
        self.on_devices = sizes.frames_bytes <= _MEMORY_FOR_REPLAY * memory * len(self._local)
        self._stack = jax.jit(self._put_together, out_shardings=self._sharded)

    def make_frames(self) -> Frames:
        """Allocates the frames that later batches come from."""
        num_envs, length, pixels = self._sizes.frames_shape
        shape, dtype = (num_envs * length, pixels), self._leaf.encoded_dtype
        self._frames = DeviceFrames(shape, dtype, self._local) if self.on_devices else Frames(shape, dtype)
        return self._frames

    def warm_up(self) -> None:
        """Compiles."""
        devices = len(self._local)
        stacks = np.zeros((devices, self._sizes.sequence_steps, self.share, self._leaf.frames), np.int32)
        for room in self._rooms:
            jax.block_until_ready(self._stack(*self._send(np.zeros((devices, room), np.int64), stacks)))

    def pack(self, rows: np.ndarray) -> Packed:
        """Starts the frames of `ReplayBuffer.frame_rows` on their way. It needs no collective, so any thread may."""
        padded = rows[:, np.arange(self.share * len(self._local)) % rows.shape[1]]
        shares = [np.unique(share, return_inverse=True) for share in np.split(padded, len(self._local), axis=1)]
        room = next(room for room in self._rooms if all(len(distinct) <= room for distinct, _ in shares))
        wanted = np.stack([np.pad(distinct, (0, room - len(distinct))) for distinct, _ in shares])
        stacks = np.stack([indices.reshape(len(rows), self.share, -1) for _, indices in shares], dtype=np.int32)
        return self._send(wanted, stacks)

    def complete(self, batch: WholeBatch, packed: Packed) -> WholeBatch:
        """The batch with its observations and any padding. Only the learner's thread may start the collective."""
        by_device = {shard.device: shard.data for shard in self._stack(*packed).addressable_shards}
        observation = Blocks(tuple(by_device[device] for device in self._local))
        padded = trajectories.pad(batch.trajectory, self.share * len(self._local))
        weights = np.pad(batch.importance_weights, (0, padded.num_unrolls - batch.trajectory.num_unrolls))
        return WholeBatch(padded._replace(steps=padded.steps._replace(observation=observation)), weights)

    def _send(self, rows: np.ndarray, stacks: np.ndarray) -> Packed:
        frames = self._frames.read(rows)
        frames = frames if self.on_devices else jax.device_put(frames, self._sharded)
        return Packed(frames, jax.device_put(stacks, self._sharded))

    def _put_together(self, frames: jax.Array, stacks: jax.Array) -> jax.Array:
        frames = jax.lax.with_sharding_constraint(frames, self._sharded)[..., : self._sizes.frames_shape[-1]]
        stacked = jax.vmap(lambda own, indices: own[indices])(frames, stacks)
        return stacked.reshape(*stacks.shape[:-1], *self._leaf.shape)

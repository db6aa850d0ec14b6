"""Stacks of frames, as Atari observes them, with each frame stored and sent once.

Consecutive stacks share all but one frame, and `_find_new_frames` finds those that do not repeat. A `FrameStore` keeps
them for replay, on the host or on the learner's devices, and a `Stacker` puts a batch's stacks together on those
devices. `pack` and `unpack` serve the unrolls that a fleet sends over the network.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oribi.agents import Agent
from oribi.runtime.devices import Layout, LearnerDevices, share_size
from oribi.runtime.learn import WholeBatch
from oribi.runtime.replay.rules import ReplaySizes
from oribi.runtime.trajectories import Blocks, pad, with_observations, without_observations
from oribi.specs import Leaf, Spec
from oribi.types import Array, Trajectory

_XLA_ALIGNMENT = 64  # in bytes
_ROWS_PER_CALL = 512  # of `_DeviceFrames`. With one size, each function compiles once.
_MEMORY_FOR_REPLAY = 0.5  # the share of each device's memory that frames may take
_SPARE_FRAMES = 1 / 16  # the share of further frames in a batch, for the whole stacks that begin episodes


class PackedStacks(NamedTuple):
    """Stacks as their distinct frames. `frames[indices]` gives the stacks again."""

    frames: Array  # [frames, pixels]
    indices: Array  # [T + 1, B, depth]


def _find_new_frames(stacks: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the frames to keep of the stacks `[T, B, depth, pixels]`, which follow the stacks `before`, `[B, ...]`.

    A stack that continues the one before adds its newest frame, and any other adds them all, so nothing is lost.
    Returns a mask `[T, B, depth]` of the added frames, and `[T, B]` the position of each stack's oldest frame among
    its env's added ones. A position below 0 lies in `before`.
    """
    depth = stacks.shape[2]
    pairs = zip([before, *stacks[:-1]], stacks, strict=True)
    begins_anew = np.stack([(stack[:, :-1] != previous[:, 1:]).any((1, 2)) for previous, stack in pairs])
    is_new = begins_anew[..., None] | (np.arange(depth) == depth - 1)
    return is_new, is_new.sum(2).cumsum(0) - depth


def pack(trajectory: Trajectory, spec: Spec) -> Trajectory:
    """The trajectory with `PackedStacks` as its observations, if those are stacks of frames."""
    depth = spec.observation.frames if isinstance(spec.observation, Leaf) else 1
    if depth == 1:
        return trajectory
    stacks = trajectory.steps.observation.reshape(*trajectory.steps.first.shape, depth, -1)
    is_new, positions = _find_new_frames(stacks[1:], before=stacks[0])
    is_new = np.concatenate([np.ones_like(is_new[:1]), is_new])  # The first stack goes whole.
    positions = np.concatenate([np.zeros_like(positions[:1]), positions + depth])
    counts = is_new.sum((0, 2))
    oldest = positions + (counts.cumsum() - counts)  # The frames lie env after env.
    frames = stacks.swapaxes(0, 1)[is_new.swapaxes(0, 1)]
    return with_observations(trajectory, PackedStacks(frames, (oldest[..., None] + np.arange(depth)).astype(np.int32)))


def unpack(packed: Trajectory, spec: Spec) -> Trajectory:
    """The inverse of `pack`, in new arrays. The arrays that Ray gives are read-only, and end with its connection."""
    if not isinstance(packed.steps.observation, PackedStacks):
        return jax.tree.map(np.array, packed)
    frames, indices = packed.steps.observation
    stacks = frames.take(indices, axis=0).reshape(*indices.shape[:2], *spec.observation.shape)
    return with_observations(jax.tree.map(np.array, without_observations(packed)), stacks)


class FrameStore:
    """A ring of single frames for each env, on the host or else on `devices`.

    A stack's position is the count of frames that its env had written before the stack's oldest.
    """

    def __init__(self, sizes: ReplaySizes, devices: list[Any] | None = None) -> None:
        assert sizes.stack
        self._leaf, self._shape = sizes.stack, sizes.frames_shape
        num_envs, self._length, pixels = sizes.frames_shape
        shape, dtype, depth = (num_envs * self._length, pixels), self._leaf.encoded_dtype, self._leaf.frames
        self.frames = _DeviceFrames(shape, dtype, devices) if devices else _HostFrames(shape, dtype)
        self._written = np.full(num_envs, depth, np.int64)  # Position 0 is a stack of zeros, for padding.
        self._newest = np.zeros((num_envs, depth, pixels), dtype)  # each env's last stack

    def add(self, envs: np.ndarray, stacks: np.ndarray) -> np.ndarray:
        """Stores the stacks `[T, B, ...]`, and returns their positions `[T, B]`."""
        stacks = stacks.reshape(*stacks.shape[:2], self._leaf.frames, -1)
        is_new, positions = _find_new_frames(stacks, before=self._newest[envs])
        positions += self._written[envs]
        self.frames.write(self.rows(envs, positions)[is_new], stacks[is_new])
        self._written[envs], self._newest[envs] = positions[-1] + self._leaf.frames, stacks[-1]
        return positions

    def rows(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`[T, B, depth]`: the rows of `frames` that make up the stacks at the positions `[T, B]` of the envs `[B]`."""
        places = (positions[..., None] + np.arange(self._leaf.frames)) % self._length
        return envs[:, None] * self._length + places

    def get(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The stacks `[T, B, ...]` at those positions, from a store on the host."""
        return self.frames.read(self.rows(envs, positions)).reshape(*positions.shape, *self._leaf.shape)

    def holds(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Whether the stack at each position still has all its frames."""
        return positions >= self._written[envs] - self._length

    def get_state(self) -> dict[str, np.ndarray]:
        """The store's arrays by name. Whatever is in host memory is the live array, and no copy."""
        return {"frames": self.frames.get_state().reshape(self._shape), "written": self._written}

    def set_state(self, frames: np.ndarray, written: np.ndarray) -> None:
        """Takes on the arrays of `get_state`."""
        frames = frames.reshape(-1, frames.shape[-1])
        self.frames.set_state(frames)
        self._written[:] = written
        (newest_rows,) = self.rows(np.arange(len(written)), written[None] - self._leaf.frames)
        self._newest = frames[newest_rows]


class _HostFrames:
    """The rings of all envs end to end in host memory, with a row of pixels for each frame."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype) -> None:
        self._rows = np.zeros(shape, dtype)

    def write(self, rows: np.ndarray, frames: np.ndarray) -> None:
        self._rows[rows] = frames

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The frames `[..., pixels]`, aligned so that XLA can use them on a CPU without a copy."""
        shape, dtype = (*rows.shape, self._rows.shape[1]), self._rows.dtype
        size = math.prod(shape) * dtype.itemsize
        room = np.empty(size + _XLA_ALIGNMENT, np.uint8)
        frames = room[-room.ctypes.data % _XLA_ALIGNMENT :][:size].view(dtype).reshape(shape)
        return self._rows.take(rows, axis=0, out=frames, mode="clip")  # Another mode would go through a buffer.

    def get_state(self) -> np.ndarray:
        return self._rows

    def set_state(self, frames: np.ndarray) -> None:
        if not np.may_share_memory(frames, self._rows):
            np.copyto(self._rows, frames)


class _DeviceFrames:
    """The rows of `_HostFrames` on several devices, each of which holds a strip of every frame's pixels.

    So all devices fill evenly, whichever sequences are drawn.
    """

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
        """The frames, which stay in strips on the devices and may end in a few pixels of padding."""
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


class Stacker:
    """Gives each of the learner's devices the distinct frames of its share of a batch, and stacks them there.

    Its `PackedStacks` have a leading axis of devices. Replay's frames live `on_devices` if they fit there.
    """

    def __init__(self, agent: Agent, sizes: ReplaySizes, layout: Layout) -> None:
        assert sizes.stack
        self._leaf, self._sizes, self._devices = sizes.stack, sizes, layout.placement.learner
        self._sharded = LearnerDevices(layout.placement, jit=True).sharded
        at_once, (_, minibatches) = sizes.replay.batches_at_once, agent.passes()
        self.share = share_size(layout.batch_size * at_once, len(self._devices), minibatches * at_once)
        # Frames are padded to one of two counts, so that only two programs compile. The larger has room for a whole
        # stack at every step.
        depth, steps = self._leaf.frames, sizes.sequence_steps
        usual = int(self.share * (steps + depth - 1) * (1 + _SPARE_FRAMES)) + 2 * depth
        most = self.share * steps * depth
        self._frame_counts = min(usual, most), most
        memory = layout.placement.platform.device_memory or 0
        self.on_devices = sizes.frames_bytes <= _MEMORY_FOR_REPLAY * memory * len(self._devices)
        self._stack = jax.jit(self._stack_frames, out_shardings=self._sharded)

    def make_store(self) -> FrameStore:
        """Allocates the store that later batches come from."""
        self._store = FrameStore(self._sizes, self._devices if self.on_devices else None)
        return self._store

    def warm_up(self) -> None:
        """Compiles the stacking for both counts of frames."""
        devices = len(self._devices)
        indices = np.zeros((devices, self._sizes.sequence_steps, self.share, self._leaf.frames), np.int32)
        for count in self._frame_counts:
            jax.block_until_ready(self._stack(*self._send(np.zeros((devices, count), np.int64), indices)))

    def send(self, rows: np.ndarray) -> PackedStacks:
        """Starts the frames of `ReplayBuffer.frame_rows` on their way. It needs no collective, so any thread may."""
        padded = rows[:, np.arange(self.share * len(self._devices)) % rows.shape[1]]
        shares = [np.unique(share, return_inverse=True) for share in np.split(padded, len(self._devices), axis=1)]
        count = next(count for count in self._frame_counts if all(len(distinct) <= count for distinct, _ in shares))
        wanted = np.stack([np.pad(distinct, (0, count - len(distinct))) for distinct, _ in shares])
        indices = np.stack([inverse.reshape(len(rows), self.share, -1) for _, inverse in shares], dtype=np.int32)
        return self._send(wanted, indices)

    def complete(self, batch: WholeBatch, packed: PackedStacks) -> WholeBatch:
        """The batch with its observations and any padding. Only the learner's thread may start this collective."""
        by_device = {shard.device: shard.data for shard in self._stack(*packed).addressable_shards}
        observation = Blocks(tuple(by_device[device] for device in self._devices))
        padded = pad(batch.trajectory, self.share * len(self._devices))
        weights = np.pad(batch.importance_weights, (0, padded.num_unrolls - batch.trajectory.num_unrolls))
        return WholeBatch(with_observations(padded, observation), weights)

    def _send(self, rows: np.ndarray, indices: np.ndarray) -> PackedStacks:
        frames = self._store.frames.read(rows)
        frames = frames if self.on_devices else jax.device_put(frames, self._sharded)
        return PackedStacks(frames, jax.device_put(indices, self._sharded))

    def _stack_frames(self, frames: jax.Array, indices: jax.Array) -> jax.Array:
        frames = jax.lax.with_sharding_constraint(frames, self._sharded)[..., : self._sizes.frames_shape[-1]]
        stacked = jax.vmap(lambda own_frames, own_indices: own_frames[own_indices])(frames, indices)
        return stacked.reshape(*indices.shape[:-1], *self._leaf.shape)

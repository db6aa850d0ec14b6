"""Replayed stacks of frames: each frame goes to the learner's device once, and the stacks are put together there."""

from typing import NamedTuple

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.replay.frame_store import Frames
from oribi.agents.replay.sizes import ReplaySizes
from oribi.runtime import trajectories
from oribi.runtime.batching.device_frames import DeviceFrames
from oribi.runtime.blocks import Blocks
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.devices import LearnerDevices, share_size
from oribi.runtime.learning.learn import WholeBatch
from oribi.steps import Array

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

"""Trajectories as they cross the network: each frame of a stack goes once."""

import dataclasses

import jax
import numpy as np

from oribi.specs import Leaf, Spec
from oribi.steps import Trajectory


@dataclasses.dataclass(frozen=True)
class PackedTrajectory:
    """If its observations are stacks, each is replaced by the index of its oldest frame in `frames`."""

    trajectory: Trajectory
    frames: np.ndarray | None  # [frames, pixels]

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in jax.tree.leaves((self.trajectory, self.frames)))


def pack(trajectory: Trajectory, spec: Spec) -> PackedTrajectory:
    """A stack that continues the one before adds one frame, and any other adds them all. Nothing is lost."""
    depth = spec.observation.frames if isinstance(spec.observation, Leaf) else 1
    if depth == 1:
        return PackedTrajectory(trajectory, None)
    length, envs = trajectory.steps.first.shape
    stacks = trajectory.steps.observation.reshape(length, envs, depth, -1).swapaxes(0, 1)
    is_new = np.ones((envs, length, depth), bool)
    is_new[:, 1:, :-1] = (stacks[:, 1:, :-1] != stacks[:, :-1, 1:]).any((2, 3))[..., None]
    oldest = is_new.sum(2).cumsum().reshape(envs, length).T - depth
    return PackedTrajectory(_with_observations(trajectory, oldest.astype(np.int32)), stacks[is_new])


def unpack(packed: PackedTrajectory, spec: Spec) -> Trajectory:
    """The inverse of `pack`, in fresh arrays. Those that Ray gives are read-only, and end with its connection."""
    trajectory = jax.tree.map(np.array, packed.trajectory)
    if packed.frames is None:
        return trajectory
    oldest, leaf = trajectory.steps.observation, spec.observation
    stacks = packed.frames.take(oldest[..., None] + np.arange(leaf.frames), axis=0)
    return _with_observations(trajectory, stacks.reshape(*oldest.shape, *leaf.shape))


def _with_observations(trajectory: Trajectory, observations: np.ndarray) -> Trajectory:
    return trajectory._replace(steps=trajectory.steps._replace(observation=observations))

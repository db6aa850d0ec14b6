"""Rearranging the unrolls of trajectories. Observations may lie on a device, and then they stay there."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from oribi.steps import Array, Trajectory


def map_columns(function: Callable[..., Array], *trajectories: Trajectory) -> Trajectory:
    """Calls `function(axis, *arrays)` for each leaf, where `axis` is the one that counts unrolls."""
    steps, extras = jax.tree.map(lambda *arrays: function(1, *arrays), *(t[:2] for t in trajectories))
    memory = jax.tree.map(lambda *arrays: function(0, *arrays), *(t.memory for t in trajectories))
    return Trajectory(steps, extras, memory)


def array_module(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else jax.numpy


def join(trajectories: list[Trajectory]) -> Trajectory:
    if len(trajectories) == 1:
        return trajectories[0]
    return map_columns(lambda axis, *arrays: array_module(arrays[0]).concatenate(arrays, axis), *trajectories)


def take(trajectory: Trajectory, columns: np.ndarray | slice) -> Trajectory:
    return map_columns(lambda axis, x: x[(slice(None),) * axis + (columns,)], trajectory)


def pad(trajectory: Trajectory, width: int) -> Trajectory:
    """Widens with copies of real unrolls, which are safe for any network, in which no transition is valid."""
    if trajectory.num_unrolls == width:
        return trajectory
    padded = take(trajectory, np.arange(width) % trajectory.num_unrolls)
    padded.steps.first[:, trajectory.num_unrolls :] = True
    return padded


def keep_first_steps(trajectory: Trajectory, count: int) -> Trajectory:
    """Invalidates all but the earliest `count` transitions."""
    first = trajectory.steps.first.copy()
    first[1:] |= trajectory.valid.cumsum().reshape(first[1:].shape) > count
    return trajectory._replace(steps=trajectory.steps._replace(first=first))

"""Dividing a run among devices so that their number changes no batch.

A host's envs are dealt in turn to lanes. Every lane gives as many unrolls to each batch, from its own envs alone, and
a device holds whole lanes. So no unroll leaves its device.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent
from oribi.agents.replay.sizes import replayed_unrolls
from oribi.runtime import trajectories
from oribi.steps import Trajectory

_MOST_REPLAY_LANES = 8  # Priorities are compared within a lane, so with replay they are few.


@dataclasses.dataclass(frozen=True)
class Lanes:
    """Those of one host. Arrays hold the envs lane after lane."""

    count: int
    num_envs: int

    @classmethod
    def plan(cls, agent: Agent, num_envs: int, batch_size: int) -> "Lanes":
        """As many as divide this host's envs and each part of its batches."""
        replay = agent.replay()
        if replay is None:
            return cls(math.gcd(num_envs, batch_size), num_envs)
        replayed = batch_size if replay.fraction is None else replayed_unrolls(agent, batch_size)
        return cls(math.gcd(num_envs, batch_size, replayed, _MOST_REPLAY_LANES), num_envs)

    @property
    def envs_each(self) -> int:
        """The envs in a lane."""
        return self.num_envs // self.count

    @property
    def envs(self) -> np.ndarray:
        """The env in each row of an array, numbered within this host."""
        return np.arange(self.num_envs).reshape(self.envs_each, self.count).T.ravel()


def by_lane(trajectory: Trajectory, each: int) -> Trajectory:
    """Every leaf with the leading axes `[lanes, each]` in place of its axis of unrolls."""

    def regroup(axis: int, x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, axis, 0)
        return x.reshape(len(x) // each, each, *x.shape[1:])

    return trajectories.map_unrolls(regroup, trajectory)


def from_lanes(grouped: Trajectory) -> Trajectory:
    """The inverse of `by_lane`."""

    def merge(axis: int, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), 0, axis)

    return trajectories.map_unrolls(merge, grouped)


def side_by_side(*grouped: Trajectory) -> Trajectory:
    """Each lane's unrolls from one after those from the other."""
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *grouped)


def invalid_where(unwanted: jax.Array | bool, trajectory: Trajectory) -> Trajectory:
    """No transition is valid where the flag is set. It is one for all, or has the shape of `steps.first`."""
    return trajectory._replace(steps=trajectory.steps._replace(first=trajectory.steps.first | unwanted))

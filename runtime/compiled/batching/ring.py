"""Prioritised replay in a device's memory, as pure functions. It keeps sequences as `ReplayBuffer` does."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Replay
from oribi.agents.replay.buffer import LEAST_PRIORITY
from oribi.agents.replay.sizes import ReplaySizes
from oribi.runtime.compiled.batching.lanes import Lanes, by_lane, from_lanes
from oribi.runtime.keys import make_key, wrap_key
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class Priorities(NamedTuple):
    """What drawing and learning change. It is small beside the steps."""

    weights: Array  # [lanes, envs each * periods]: each sequence's priority to the exponent, or 0 if it is not whole
    highest: Array  # [lanes]
    key: Array  # [lanes, 2]


class RingState(NamedTuple):
    """A ring of steps for each env. All have written as many periods."""

    stored: Trajectory  # [lanes, envs each, steps, ...]. Memory has a row for each period instead.
    written: Array  # [lanes]
    priorities: Priorities


class Ring:
    """A sequence is named within its lane by a slot: its env times the periods in a ring, plus its first period."""

    def __init__(self, sizes: ReplaySizes, lanes: Lanes) -> None:
        self._sizes, self._lanes, self._period = sizes, lanes, sizes.replay.period
        self._periods = sizes.periods_per_env
        self._padding = math.ceil(sizes.replay.burn_in / self._period)

    def initial_state(self, entropy: tuple[int, ...]) -> RingState:
        """An empty one for this host's lanes."""
        count, blank, envs = self._lanes.count, self._sizes.blank, (self._lanes.count, self._lanes.envs_each)
        rows = (*envs, self._sizes.steps_per_env)
        steps, extras = jax.tree.map(lambda x: np.zeros((*rows, *x.shape[2:]), x.dtype), (blank.steps, blank.extras))
        steps.first[:] = True
        memory = jax.tree.map(lambda x: np.zeros((*envs, self._periods, *x.shape[1:]), x.dtype), blank.memory)
        weights = np.zeros((count, self._lanes.envs_each * self._periods), np.float32)
        keys = np.stack([make_key(*entropy, lane) for lane in range(count)])
        priorities = Priorities(weights, np.ones(count, np.float32), keys)
        return RingState(Trajectory(steps, extras, memory), np.full(count, self._padding, np.int32), priorities)

    def steps_held(self, rounds: int) -> int:
        """After so many periods have been added."""
        return min(rounds + self._padding, self._periods) * self._period * self._lanes.num_envs

    def has_seen(self, state: RingState, steps: Array) -> Array:
        """Whether this host has added that many steps, and a sequence can be drawn."""
        added = (state.written[0] - self._padding).astype(jnp.float32) * (self._period * self._lanes.num_envs)
        return (added >= steps) & (state.written[0] >= self._sizes.sequence_periods)

    def add(
        self, state: RingState, unroll: Trajectory, replay: Replay, first_priorities: Callable[[Trajectory], Tree]
    ) -> RingState:
        """Stores one period of each env, and gives the sequences that it completes their priorities."""
        unroll = jax.tree.map(jnp.nan_to_num, unroll)  # An env's fault ends the run, and must not spoil its replay.
        new = by_lane(unroll._replace(steps=jax.tree.map(lambda x: x[:-1], unroll.steps)), self._lanes.envs_each)
        place, write = state.written[0] % self._periods, functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2)
        steps, extras = jax.tree.map(lambda ring, x: write(ring, x, place * self._period), state.stored[:2], new[:2])
        memory = jax.tree.map(lambda ring, x: write(ring, x[:, :, None], place), state.stored.memory, new.memory)
        stored, written = Trajectory(steps, extras, memory), state.written + 1

        ring_starts = np.arange(self._lanes.envs_each) * self._periods
        priorities = state.priorities._replace(weights=state.priorities.weights.at[:, ring_starts + place].set(0.0))
        completed = written[0] - self._sizes.sequence_periods
        slots = jnp.tile(ring_starts + completed % self._periods, (len(written), 1))
        without_observations = stored._replace(steps=steps._replace(observation=None))
        first = first_priorities(from_lanes(self.gather(without_observations, slots)))
        with_new = self.set_priorities(
            priorities, slots, jnp.full(slots.shape, jnp.nan) if first is None else first, replay
        )
        priorities = jax.tree.map(functools.partial(jnp.where, completed >= 0), with_new, priorities)
        return RingState(stored, written, priorities)

    def draw(self, priorities: Priorities, count: int, replay: Replay) -> tuple[Priorities, Array, Array]:
        """`[lanes, count]` slots by their priorities, and their importance weights before division by the largest."""

        def in_one_lane(weights: Array, key_data: Array) -> tuple[Array, Array, Array]:
            key, next_key = jax.random.split(wrap_key(key_data))
            one_from_each_stratum = (jnp.arange(count) + jax.random.uniform(key, (count,))) / count
            slots, total = _find(weights, one_from_each_stratum)
            return jax.random.key_data(next_key), slots, (weights[slots] / total) ** -replay.importance_exponent

        keys, slots, importance_weights = jax.vmap(in_one_lane)(priorities.weights, priorities.key)
        return priorities._replace(key=keys), slots, importance_weights

    def gather(self, stored: Trajectory, slots: Array) -> Trajectory:
        """Those sequences, `by_lane`."""
        lanes, (envs, periods) = np.arange(len(slots))[:, None], jnp.divmod(slots, self._periods)
        times = periods[..., None] * self._period + np.arange(self._sizes.sequence_steps)[None, None]
        times %= self._sizes.steps_per_env
        steps = jax.tree.map(lambda ring: ring[lanes[..., None], envs[..., None], times], stored.steps)
        extras = jax.tree.map(lambda ring: ring[lanes[..., None], envs[..., None], times[..., :-1]], stored.extras)
        return Trajectory(steps, extras, jax.tree.map(lambda ring: ring[lanes, envs, periods], stored.memory))

    def set_priorities(self, priorities: Priorities, slots: Array, values: Array, replay: Replay) -> Priorities:
        """A value that is not finite gives its lane's highest so far."""
        values = values.reshape(slots.shape)
        values = jnp.where(jnp.isfinite(values), jnp.maximum(values, LEAST_PRIORITY), priorities.highest[:, None])
        weights = priorities.weights.at[np.arange(len(slots))[:, None], slots].set(values**replay.priority_exponent)
        return Priorities(weights, jnp.maximum(priorities.highest, values.max(1)), priorities.key)


def _find(weights: Array, fractions: Array) -> tuple[Array, Array]:
    """The index at each fraction of the cumulative weight, and the total. Two short running sums beat a long one."""
    width = math.isqrt(len(weights) - 1) + 1
    blocks = jnp.pad(weights, (0, -len(weights) % width)).reshape(-1, width)
    sums = blocks.sum(1)

    def search(weights: Array, target: Array) -> tuple[Array, Array]:
        ends = weights.cumsum()
        index = ((weights > 0) * (1 + (ends > target))).argmax()  # Whatever the rounding, its weight is not 0.
        return index, target - (ends[index] - weights[index])

    def find_one(fraction: Array) -> Array:
        block, rest = search(sums, fraction * sums.sum())
        return block * width + search(blocks[block], rest)[0]

    return jax.vmap(find_one)(fractions), sums.sum()

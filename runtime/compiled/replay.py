"""Prioritised replay in a device's memory, as pure functions. It keeps sequences as `ReplayBuffer` does.

Batches from replay on the device, wholly or in part.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent, Replay
from oribi.runtime.compiled.batches import (
    JittableSource,
    LaneQueue,
    Learn,
    Shards,
    StepContext,
    by_lane,
    from_lanes,
    invalid_where,
    side_by_side,
)
from oribi.runtime.component import make_key, wrap_key
from oribi.runtime.gradient import AXIS
from oribi.runtime.hyperparameters import traced_agent
from oribi.runtime.learn import WholeBatch
from oribi.runtime.replay.buffer import LEAST_PRIORITY, ReplaySizes, batches_per_step, replayed_unrolls
from oribi.runtime.replay.source import first_priorities
from oribi.types import Array, Trajectory, Tree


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

    def __init__(self, sizes: ReplaySizes, shards: Shards) -> None:
        self._sizes, self._lanes, self._period = sizes, shards, sizes.replay.period
        self._periods = sizes.periods_per_env
        self._padding = math.ceil(sizes.replay.burn_in / self._period)

    def initial_state(self, entropy: tuple[int, ...]) -> RingState:
        """An empty one for this host's lanes."""
        count, dummy, envs = self._lanes.count, self._sizes.dummy, (self._lanes.count, self._lanes.envs_each)
        rows = (*envs, self._sizes.steps_per_env)
        steps, extras = jax.tree.map(lambda x: np.zeros((*rows, *x.shape[2:]), x.dtype), (dummy.steps, dummy.extras))
        steps.first[:] = True
        memory = jax.tree.map(lambda x: np.zeros((*envs, self._periods, *x.shape[1:]), x.dtype), dummy.memory)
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
        """`[shards, count]` slots by their priorities, and their importance weights before division by the largest."""

        def in_one_lane(weights: Array, key_data: Array) -> tuple[Array, Array, Array]:
            key, next_key = jax.random.split(wrap_key(key_data))
            one_from_each_stratum = (jnp.arange(count) + jax.random.uniform(key, (count,))) / count
            slots, total = _find(weights, one_from_each_stratum)
            return jax.random.key_data(next_key), slots, (weights[slots] / total) ** -replay.importance_exponent

        keys, slots, importance_weights = jax.vmap(in_one_lane)(priorities.weights, priorities.key)
        return priorities._replace(key=keys), slots, importance_weights

    def gather(self, stored: Trajectory, slots: Array) -> Trajectory:
        """Those sequences, `by_lane`."""
        shards, (envs, periods) = np.arange(len(slots))[:, None], jnp.divmod(slots, self._periods)
        times = periods[..., None] * self._period + np.arange(self._sizes.sequence_steps)[None, None]
        times %= self._sizes.steps_per_env
        steps = jax.tree.map(lambda ring: ring[shards[..., None], envs[..., None], times], stored.steps)
        extras = jax.tree.map(lambda ring: ring[shards[..., None], envs[..., None], times[..., :-1]], stored.extras)
        return Trajectory(steps, extras, jax.tree.map(lambda ring: ring[shards, envs, periods], stored.memory))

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


class _State(NamedTuple):
    ring: RingState
    pending: Tree  # the batches that are due, or the fresh unrolls that wait


class _WithRing(JittableSource):
    """As on the host, an unroll is stored after the batches that it pays for. Priorities apply at once."""

    fresh = False

    def __init__(self, agent: Agent, shards: Shards, batch_size: int, sizes: ReplaySizes) -> None:
        self.unroll_length, self.batch_length = sizes.replay.period, sizes.sequence_steps - 1
        self.batches_at_once, self.replay_bytes = sizes.replay.batches_at_once, sizes.bytes
        self._agent, self._lanes, self._sizes, self._ring = agent, shards, sizes, Ring(sizes, shards)
        self._batch_size = batch_size * self.batches_at_once

    def min_size(self, total_steps: int) -> float:
        return self._sizes.min_size(total_steps)

    def steps_held(self, rounds: int) -> int:
        return self._ring.steps_held(rounds)

    def _replay(self, step_context: StepContext) -> Replay:
        replay = traced_agent(self._agent, step_context.hparams).replay()
        assert replay is not None
        return replay

    def _store(self, ring: RingState, unroll: Trajectory, step_context: StepContext) -> RingState:
        first = functools.partial(first_priorities, self._agent, step_context.hparams, step_context.reward_moments)
        return self._ring.add(ring, unroll, self._replay(step_context), first)


class JittableReplay(_WithRing):
    """Gives a fixed number of batches for each unroll."""

    def initial_state(self, entropy: tuple[int, ...]) -> _State:
        return _State(self._ring.initial_state(entropy), np.zeros(self._lanes.count, np.float32))

    def feed(
        self, state: Tree, unroll: Trajectory, step_context: StepContext, learn: Learn, carry: Tree
    ) -> tuple[Tree, Tree]:
        (ring, due), replay = state, self._replay(step_context)
        per_step = batches_per_step(traced_agent(self._agent, step_context.hparams), self._batch_size)
        is_ready = step_context.active & self._ring.has_seen(ring, step_context.min_size)
        due += is_ready * per_step * (self.unroll_length * self._lanes.num_envs)

        def learn_one(_: Array, both: tuple[Priorities, Tree]) -> tuple[Priorities, Tree]:
            priorities, slots, weights = self._ring.draw(both[0], self._batch_size // self._lanes.count, replay)
            batch = WholeBatch(from_lanes(self._ring.gather(ring.stored, slots)), weights.ravel())
            carry, new = learn(both[1], batch)
            return priorities if new is None else self._ring.set_priorities(priorities, slots, new, replay), carry

        priorities, carry = jax.lax.fori_loop(0, due[0].astype(jnp.int32), learn_one, (ring.priorities, carry))
        return _State(self._store(ring._replace(priorities=priorities), unroll, step_context), due % 1), carry


class JittableMixed(_WithRing):
    """Each fresh unroll is in one batch, and replay fills the rest of it. Until replay is ready, padding does."""

    def __init__(self, agent: Agent, shards: Shards, batch_size: int, sizes: ReplaySizes) -> None:
        super().__init__(agent, shards, batch_size, sizes)
        self._replayed = replayed_unrolls(agent, batch_size) // shards.count
        self._queue = LaneQueue(shards, batch_size // shards.count - self._replayed, sizes.dummy, agent.unroll_length)

    def initial_state(self, entropy: tuple[int, ...]) -> _State:
        return _State(self._ring.initial_state(entropy), self._queue.initial_state())

    def feed(
        self, state: Tree, unroll: Trajectory, step_context: StepContext, learn: Learn, carry: Tree
    ) -> tuple[Tree, Tree]:
        (ring, waiting), replay = state, self._replay(step_context)
        is_ready = step_context.active & self._ring.has_seen(ring, step_context.min_size)

        def use(both: tuple[Priorities, Tree], fresh: Trajectory) -> tuple[Priorities, Tree]:
            priorities, slots, weights = self._ring.draw(both[0], self._replayed, replay)
            weights = jnp.where(is_ready, weights / jax.lax.pmax(weights.max(initial=0), AXIS), 0.0)
            padding = invalid_where(True, jax.tree.map(lambda x: x[:, np.zeros(self._replayed, int)], fresh))
            replayed = jax.tree.map(
                functools.partial(jnp.where, is_ready), self._ring.gather(ring.stored, slots), padding
            )
            weights = jnp.concatenate([weights, jnp.ones(fresh.steps.first.shape[:2])], axis=1)
            carry, new = learn(both[1], WholeBatch(from_lanes(side_by_side(replayed, fresh)), weights.ravel()))
            if new is None or not self._replayed:
                return priorities, carry
            updated = self._ring.set_priorities(
                priorities, slots, new.reshape(weights.shape)[:, : self._replayed], replay
            )
            return jax.tree.map(functools.partial(jnp.where, is_ready), updated, priorities), carry

        waiting, (priorities, carry) = self._queue.drain(
            waiting, unroll, step_context.run_ends, use, (ring.priorities, carry)
        )
        return _State(self._store(ring._replace(priorities=priorities), unroll, step_context), waiting), carry

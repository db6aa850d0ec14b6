"""Prioritised replay in a device's memory, as pure functions, and the compiled loop's batch sources that draw from it.

`Ring` keeps the sequences that `ReplayBuffer` keeps on the host, by the same `rules`. `JittableReplay` makes whole
batches of them, and `JittableMixed` adds them to fresh unrolls. Unlike on the host, a batch's priorities apply at once.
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
    Learn,
    ShardQueue,
    Shards,
    StepContext,
    by_shard,
    invalid_where,
    merge_shards,
    side_by_side,
)
from oribi.runtime.component import make_key, wrap_key
from oribi.runtime.gradient import AXIS
from oribi.runtime.hyperparameters import traced_agent
from oribi.runtime.learn import WholeBatch
from oribi.runtime.replay import rules
from oribi.runtime.replay.rules import ReplaySizes
from oribi.runtime.trajectories import without_observations
from oribi.types import Array, Trajectory, Tree


class _PriorityState(NamedTuple):
    """The part of a ring's state that drawing and learning change. It is small beside the steps."""

    weights: Array  # [shards, envs each * periods]: each sequence's priority to the exponent, or 0 if it is not whole
    highest: Array  # [shards]
    key: Array  # [shards, 2]


class _RingState(NamedTuple):
    """A ring of steps for each env. All envs have written the same number of periods."""

    stored: Trajectory  # [shards, envs each, steps, ...]. The recurrent state has a row for each period instead.
    written: Array  # [shards]
    priorities: _PriorityState


class Ring:
    """The functions that store and draw the sequences of a `_RingState`.

    A sequence is named within its shard by a slot: its env times the periods in a ring, plus its first period.
    """

    def __init__(self, sizes: ReplaySizes, shards: Shards) -> None:
        self._sizes, self._shards, self._period = sizes, shards, sizes.replay.period
        self._periods, self._padding = sizes.periods_per_env, sizes.padding_periods

    def initial_state(self, entropy: tuple[int, ...]) -> _RingState:
        """The empty rings of this host's shards."""
        count, dummy, envs = self._shards.count, self._sizes.dummy, (self._shards.count, self._shards.envs_each)
        rows = (*envs, self._sizes.steps_per_env)
        steps, extras = jax.tree.map(lambda x: np.zeros((*rows, *x.shape[2:]), x.dtype), (dummy.steps, dummy.extras))
        steps.first[:] = True
        memory = jax.tree.map(lambda x: np.zeros((*envs, self._periods, *x.shape[1:]), x.dtype), dummy.memory)
        weights = np.zeros((count, self._shards.envs_each * self._periods), np.float32)
        keys = np.stack([make_key(*entropy, shard) for shard in range(count)])
        priorities = _PriorityState(weights, np.ones(count, np.float32), keys)
        return _RingState(Trajectory(steps, extras, memory), np.full(count, self._padding, np.int32), priorities)

    def steps_held(self, rounds: int) -> int:
        """The capacity in use after `rounds` periods have been added, as `ReplayBuffer.size` counts it."""
        return min(rounds + self._padding, self._periods) * self._period * self._shards.num_envs

    def has_seen(self, state: _RingState, steps: Array) -> Array:
        """Whether this host has added that many steps, and a sequence can be drawn."""
        added = (state.written[0] - self._padding).astype(jnp.float32) * (self._period * self._shards.num_envs)
        return (added >= steps) & (state.written[0] >= self._sizes.sequence_periods)

    def add(
        self, state: _RingState, unroll: Trajectory, replay: Replay, first_priorities: Callable[[Trajectory], Tree]
    ) -> _RingState:
        """Stores one period of each env, and gives the sequences that it completes their priorities."""
        unroll = jax.tree.map(jnp.nan_to_num, unroll)  # An env's fault ends the run, and must not spoil its replay.
        new = by_shard(unroll._replace(steps=jax.tree.map(lambda x: x[:-1], unroll.steps)), self._shards.envs_each)
        place, write = state.written[0] % self._periods, functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2)
        steps, extras = jax.tree.map(lambda ring, x: write(ring, x, place * self._period), state.stored[:2], new[:2])
        memory = jax.tree.map(lambda ring, x: write(ring, x[:, :, None], place), state.stored.memory, new.memory)
        stored, written = Trajectory(steps, extras, memory), state.written + 1

        ring_starts = np.arange(self._shards.envs_each) * self._periods
        priorities = state.priorities._replace(weights=state.priorities.weights.at[:, ring_starts + place].set(0.0))
        completed = written[0] - self._sizes.sequence_periods
        slots = jnp.tile(ring_starts + completed % self._periods, (len(written), 1))
        first = first_priorities(merge_shards(self.gather(without_observations(stored), slots)))
        first = jnp.full(slots.shape, jnp.nan) if first is None else first
        with_new = self.set_priorities(priorities, slots, first, replay)
        return _RingState(stored, written, _select(completed >= 0, with_new, priorities))

    def draw(self, priorities: _PriorityState, count: int, replay: Replay) -> tuple[_PriorityState, Array, Array]:
        """Draws slots `[shards, count]` by their priorities. Also returns their importance weights."""

        def in_one_shard(weights: Array, key_data: Array) -> tuple[Array, Array, Array]:
            key, next_key = jax.random.split(wrap_key(key_data))
            slots, total = _find(weights, rules.stratified(jax.random.uniform(key, (count,))))
            return jax.random.key_data(next_key), slots, rules.importance_weights(weights[slots] / total, replay)

        keys, slots, importance_weights = jax.vmap(in_one_shard)(priorities.weights, priorities.key)
        return priorities._replace(key=keys), slots, importance_weights

    def gather(self, stored: Trajectory, slots: Array) -> Trajectory:
        """The sequences in those slots, `by_shard`."""
        shards, (envs, periods) = np.arange(len(slots))[:, None], jnp.divmod(slots, self._periods)
        times = periods[..., None] * self._period + np.arange(self._sizes.sequence_steps)[None, None]
        times %= self._sizes.steps_per_env
        steps = jax.tree.map(lambda ring: ring[shards[..., None], envs[..., None], times], stored.steps)
        extras = jax.tree.map(lambda ring: ring[shards[..., None], envs[..., None], times[..., :-1]], stored.extras)
        return Trajectory(steps, extras, jax.tree.map(lambda ring: ring[shards, envs, periods], stored.memory))

    def set_priorities(self, priorities: _PriorityState, slots: Array, values: Array, replay: Replay) -> _PriorityState:
        """Sets the priorities of those slots. A value that is not finite gives its shard's highest so far."""
        values = rules.usable_priorities(jnp, values.reshape(slots.shape), priorities.highest[:, None])
        weights = priorities.weights.at[np.arange(len(slots))[:, None], slots].set(values**replay.priority_exponent)
        return _PriorityState(weights, jnp.maximum(priorities.highest, values.max(1)), priorities.key)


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


def _select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


class _SourceState(NamedTuple):
    ring: _RingState
    pending: Tree  # the batches that are due, or the fresh unrolls that wait


class _SourceWithRing(JittableSource):
    """A source that stores every unroll in a `Ring`, after the batches that the unroll makes due, as on the host."""

    fresh = False

    def __init__(self, agent: Agent, shards: Shards, batch_size: int, sizes: ReplaySizes) -> None:
        self.unroll_length, self.batch_length = sizes.replay.period, sizes.sequence_steps - 1
        self.batches_at_once, self.replay_bytes = sizes.replay.batches_at_once, sizes.bytes
        self._agent, self._shards, self._sizes, self._ring = agent, shards, sizes, Ring(sizes, shards)
        self._batch_size = batch_size * self.batches_at_once

    def min_size(self, total_steps: int) -> float:
        return self._sizes.min_size(total_steps)

    def steps_held(self, rounds: int) -> int:
        return self._ring.steps_held(rounds)

    def _replay(self, context: StepContext) -> Replay:
        return rules.replay_of(traced_agent(self._agent, context.hparams))

    def _store(self, ring: _RingState, unroll: Trajectory, context: StepContext) -> _RingState:
        first = functools.partial(rules.first_priorities, self._agent, context.hparams, context.reward_moments)
        return self._ring.add(ring, unroll, self._replay(context), first)


class JittableReplay(_SourceWithRing):
    """Gives `Replay.ratio` replayed steps for each new step."""

    def initial_state(self, entropy: tuple[int, ...]) -> _SourceState:
        return _SourceState(self._ring.initial_state(entropy), np.zeros(self._shards.count, np.float32))

    def feed(
        self, state: Tree, unroll: Trajectory, context: StepContext, learn: Learn, carry: Tree
    ) -> tuple[Tree, Tree]:
        (ring, due), replay = state, self._replay(context)
        per_step = rules.batches_per_step(traced_agent(self._agent, context.hparams), self._batch_size)
        is_ready = context.active & self._ring.has_seen(ring, context.min_size)
        due += is_ready * per_step * (self.unroll_length * self._shards.num_envs)

        def learn_one(_: Array, both: tuple[_PriorityState, Tree]) -> tuple[_PriorityState, Tree]:
            priorities, slots, weights = self._ring.draw(both[0], self._batch_size // self._shards.count, replay)
            batch = WholeBatch(merge_shards(self._ring.gather(ring.stored, slots)), weights.ravel())
            carry, new = learn(both[1], batch)
            return priorities if new is None else self._ring.set_priorities(priorities, slots, new, replay), carry

        priorities, carry = jax.lax.fori_loop(0, due[0].astype(jnp.int32), learn_one, (ring.priorities, carry))
        return _SourceState(self._store(ring._replace(priorities=priorities), unroll, context), due % 1), carry


class JittableMixed(_SourceWithRing):
    """Puts each fresh unroll in one batch, of which replay fills `Replay.fraction`. Until it is ready, padding does."""

    def __init__(self, agent: Agent, shards: Shards, batch_size: int, sizes: ReplaySizes) -> None:
        super().__init__(agent, shards, batch_size, sizes)
        self._replayed = rules.replayed_unrolls(agent, batch_size) // shards.count
        self._queue = ShardQueue(shards, batch_size // shards.count - self._replayed, sizes.dummy, agent.unroll_length)

    def initial_state(self, entropy: tuple[int, ...]) -> _SourceState:
        return _SourceState(self._ring.initial_state(entropy), self._queue.initial_state())

    def feed(
        self, state: Tree, unroll: Trajectory, context: StepContext, learn: Learn, carry: Tree
    ) -> tuple[Tree, Tree]:
        (ring, waiting), replay = state, self._replay(context)
        is_ready = context.active & self._ring.has_seen(ring, context.min_size)

        def use(both: tuple[_PriorityState, Tree], fresh: Trajectory) -> tuple[_PriorityState, Tree]:
            priorities, slots, weights = self._ring.draw(both[0], self._replayed, replay)
            weights = jnp.where(is_ready, weights / jax.lax.pmax(weights.max(initial=0), AXIS), 0.0)
            padding = invalid_where(True, jax.tree.map(lambda x: x[:, np.zeros(self._replayed, int)], fresh))
            replayed = _select(is_ready, self._ring.gather(ring.stored, slots), padding)
            weights = jnp.concatenate([weights, jnp.ones(fresh.steps.first.shape[:2])], axis=1)
            carry, new = learn(both[1], WholeBatch(merge_shards(side_by_side(replayed, fresh)), weights.ravel()))
            if new is None or not self._replayed:
                return priorities, carry
            new = new.reshape(weights.shape)[:, : self._replayed]
            return _select(is_ready, self._ring.set_priorities(priorities, slots, new, replay), priorities), carry

        waiting, (priorities, carry) = self._queue.drain(
            waiting, unroll, context.run_ends, use, (ring.priorities, carry)
        )
        return _SourceState(self._store(ring._replace(priorities=priorities), unroll, context), waiting), carry

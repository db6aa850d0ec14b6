"""Batches from replay on the device, wholly or in part."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent, Replay
from oribi.agents.replay.sizes import ReplaySizes, batches_per_step, replayed_unrolls
from oribi.runtime.batching.replay_store import first_priorities
from oribi.runtime.compiled.batching.lanes import Lanes, from_lanes, invalid_where, side_by_side
from oribi.runtime.compiled.batching.queue import LaneQueue
from oribi.runtime.compiled.batching.ring import Priorities, Ring, RingState
from oribi.runtime.compiled.batching.source import Learn, Occasion, PureSource
from oribi.runtime.learning.learn import WholeBatch
from oribi.runtime.learning.state import AXIS
from oribi.runtime.steering import traced_agent
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class _State(NamedTuple):
    ring: RingState
    pending: Tree  # the batches that are due, or the fresh unrolls that wait


class _WithRing(PureSource):
    """As on the host, an unroll is stored after the batches that it pays for. Priorities apply at once."""

    fresh = False

    def __init__(self, agent: Agent, lanes: Lanes, batch_size: int, sizes: ReplaySizes) -> None:
        self.unroll_length, self.batch_length = sizes.replay.period, sizes.sequence_steps - 1
        self.batches_at_once, self.replay_bytes = sizes.replay.batches_at_once, sizes.bytes
        self._agent, self._lanes, self._sizes, self._ring = agent, lanes, sizes, Ring(sizes, lanes)
        self._batch_size = batch_size * self.batches_at_once

    def min_size(self, total_steps: int) -> float:
        return self._sizes.min_size(total_steps)

    def steps_held(self, rounds: int) -> int:
        return self._ring.steps_held(rounds)

    def _replay(self, occasion: Occasion) -> Replay:
        replay = traced_agent(self._agent, occasion.clock).replay()
        assert replay is not None
        return replay

    def _store(self, ring: RingState, unroll: Trajectory, occasion: Occasion) -> RingState:
        first = functools.partial(first_priorities, self._agent, occasion.clock, occasion.reward_moments)
        return self._ring.add(ring, unroll, self._replay(occasion), first)


class PureReplay(_WithRing):
    """Gives a fixed number of batches for each unroll."""

    def initial_state(self, entropy: tuple[int, ...]) -> _State:
        return _State(self._ring.initial_state(entropy), np.zeros(self._lanes.count, np.float32))

    def feed(self, state: Tree, unroll: Trajectory, occasion: Occasion, learn: Learn, carry: Tree) -> tuple[Tree, Tree]:
        (ring, due), replay = state, self._replay(occasion)
        per_step = batches_per_step(traced_agent(self._agent, occasion.clock), self._batch_size)
        is_ready = occasion.active & self._ring.has_seen(ring, occasion.min_size)
        due += is_ready * per_step * (self.unroll_length * self._lanes.num_envs)

        def learn_one(_: Array, both: tuple[Priorities, Tree]) -> tuple[Priorities, Tree]:
            priorities, slots, weights = self._ring.draw(both[0], self._batch_size // self._lanes.count, replay)
            batch = WholeBatch(from_lanes(self._ring.gather(ring.stored, slots)), weights.ravel())
            carry, new = learn(both[1], batch)
            return priorities if new is None else self._ring.set_priorities(priorities, slots, new, replay), carry

        priorities, carry = jax.lax.fori_loop(0, due[0].astype(jnp.int32), learn_one, (ring.priorities, carry))
        return _State(self._store(ring._replace(priorities=priorities), unroll, occasion), due % 1), carry


class PureMixed(_WithRing):
    """Each fresh unroll is in one batch, and replay fills the rest of it. Until replay is ready, padding does."""

    def __init__(self, agent: Agent, lanes: Lanes, batch_size: int, sizes: ReplaySizes) -> None:
        super().__init__(agent, lanes, batch_size, sizes)
        self._replayed = replayed_unrolls(agent, batch_size) // lanes.count
        self._queue = LaneQueue(lanes, batch_size // lanes.count - self._replayed, sizes.blank, agent.unroll_length)

    def initial_state(self, entropy: tuple[int, ...]) -> _State:
        return _State(self._ring.initial_state(entropy), self._queue.initial_state())

    def feed(self, state: Tree, unroll: Trajectory, occasion: Occasion, learn: Learn, carry: Tree) -> tuple[Tree, Tree]:
        (ring, waiting), replay = state, self._replay(occasion)
        replayed_unrolls(traced_agent(self._agent, occasion.clock), self._batch_size)  # It sets shapes, so it is fixed.
        is_ready = occasion.active & self._ring.has_seen(ring, occasion.min_size)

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
            waiting, unroll, occasion.run_ends, use, (ring.priorities, carry)
        )
        return _State(self._store(ring._replace(priorities=priorities), unroll, occasion), waiting), carry

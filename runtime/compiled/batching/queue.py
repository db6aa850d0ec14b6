"""Batches of fresh unrolls, on the device."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent
from oribi.runtime import trajectories
from oribi.runtime.compiled.batching.lanes import Lanes, by_lane, from_lanes, invalid_where, side_by_side
from oribi.runtime.compiled.batching.source import Learn, Occasion, PureSource
from oribi.runtime.learning.learn import WholeBatch
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class Waiting(NamedTuple):
    """Unrolls that fill no batch yet."""

    unrolls: Trajectory  # [lanes, room, ...], of which the last `count` wait
    count: Array  # [lanes]


class LaneQueue:
    """Cuts each lane's stream of unrolls into groups of `size`. Unless it `may_wait`, each round's last is padded."""

    def __init__(self, lanes: Lanes, size: int, blank: Trajectory, length: int, may_wait: bool = True) -> None:
        self._lanes, self._size, self._may_wait = lanes, size, may_wait
        self._is_even = lanes.envs_each % size == 0
        self._room = size - 1 if may_wait and not self._is_even else 0
        self._one_unroll = trajectories.stretch(blank, length, 1)

    def initial_state(self) -> Waiting:
        """An empty queue."""

        def blanks(axis: int, x: np.ndarray) -> np.ndarray:
            return np.zeros((self._lanes.count, self._room, *x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)

        return Waiting(trajectories.map_unrolls(blanks, self._one_unroll), np.zeros(self._lanes.count, np.int32))

    def drain(
        self,
        waiting: Waiting,
        unroll: Trajectory,
        run_ends: Array,
        use: Callable[[Tree, Trajectory], Tree],
        carry: Tree,
    ) -> tuple[Waiting, Tree]:
        """Calls `use` on each group, which comes `by_lane`."""
        size, arriving = self._size, self._lanes.envs_each
        line = by_lane(unroll, arriving)
        if arriving == size:
            return waiting, use(carry, line)
        line = side_by_side(waiting.unrolls, line)
        padding = invalid_where(True, jax.tree.map(lambda x: x[:, np.full(size - 1, -1)], line))
        padded = line if self._is_even else side_by_side(line, padding)
        available, flush = waiting.count[0] + arriving, run_ends | (not self._may_wait)

        def use_group(index: Array, carry: Tree) -> Tree:
            start = self._room - waiting.count[0] + index * size
            return use(carry, jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, axis=1), padded))

        carry = jax.lax.fori_loop(0, (available + flush * (size - 1)) // size, use_group, carry)
        left = jnp.full_like(waiting.count, jnp.where(flush, 0, available % size))
        return Waiting(jax.tree.map(lambda x: x[:, arriving:], line), left), carry


class PureQueue(PureSource):
    """Gives the batches that `QueueSource` would."""

    fresh = True

    def __init__(self, agent: Agent, lanes: Lanes, batch_size: int, blank: Trajectory) -> None:
        self.unroll_length = self.batch_length = agent.unroll_length
        size = batch_size // lanes.count
        self._queue = LaneQueue(lanes, size, blank, agent.unroll_length, may_wait=not agent.stale_gradients)

    def initial_state(self, entropy: tuple[int, ...]) -> Waiting:
        return self._queue.initial_state()

    def feed(self, state: Tree, unroll: Trajectory, occasion: Occasion, learn: Learn, carry: Tree) -> tuple[Tree, Tree]:
        def use(carry: Tree, group: Trajectory) -> Tree:
            batch = from_lanes(group)
            return learn(carry, WholeBatch(batch, jnp.ones(batch.num_unrolls)))[0]

        return self._queue.drain(state, unroll, occasion.run_ends, use, carry)

"""Batches of fresh unrolls."""

from collections.abc import Iterator

import numpy as np

from oribi.agents import Agent
from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.batching.source import BatchSource
from oribi.runtime.learning.learn import WholeBatch
from oribi.steps import Trajectory
from oribi.trees import Tree


class UnrollQueue:
    """Unrolls that wait to be learned from, first in, first out."""

    def __init__(self) -> None:
        self._waiting: list[Trajectory] = []

    def put(self, trajectory: Trajectory) -> None:
        """Adds its unrolls."""
        self._waiting.append(trajectory)

    def take(self, size: int) -> list[Trajectory]:
        """As many groups of `size` unrolls as there are."""
        waiting = sum(trajectory.num_unrolls for trajectory in self._waiting)
        if waiting < size:
            return []
        joined = trajectories.join(self._waiting)
        if waiting == size:  # the usual case, in which observations on a device need no cutting
            self._waiting = []
            return [joined]
        pieces = [trajectories.take(joined, slice(start, start + size)) for start in range(0, waiting, size)]
        full = waiting // size
        self._waiting = pieces[full:]
        return pieces[:full]

    def take_rest(self) -> list[Trajectory]:
        """One group of all that wait, or none."""
        waiting, self._waiting = self._waiting, []
        return [trajectories.join(waiting)] if waiting else []


class QueueSource(BatchSource):
    """Cuts the stream of unrolls into batches of `batch_size`. Less than one ever waits here, and it is not saved."""

    fresh = True

    def __init__(self, agent: Agent, batch_size: int) -> None:
        self.unroll_length = self.batch_length = agent.unroll_length
        self.memory_use = {}
        self._batch_size, self._stale_gradients = batch_size, agent.stale_gradients
        self._equal_weights = np.broadcast_to(np.float32(1), batch_size)
        self._queue = UnrollQueue()

    def batches(self, unroll: Unroll, all_ready: bool) -> Iterator[WholeBatch]:
        acting_params = unroll.snapshot.params if self._stale_gradients else None
        self._queue.put(unroll.trajectory)
        for trajectory in self._queue.take(self._batch_size):
            yield WholeBatch(trajectory, self._equal_weights, acting_params)
        if self._stale_gradients:  # A gradient has one set of parameters, so a batch cannot wait for the next unroll.
            yield from self._padded_rest(acting_params)

    def last_batches(self) -> Iterator[WholeBatch]:
        return self._padded_rest(acting_params=None)

    def _padded_rest(self, acting_params: Tree | None) -> Iterator[WholeBatch]:
        for rest in self._queue.take_rest():
            yield WholeBatch(trajectories.pad(rest, self._batch_size), self._equal_weights, acting_params)

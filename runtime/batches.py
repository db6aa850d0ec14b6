"""The seam between actors' unrolls and the learner's batches.

Batches of fresh unrolls.
"""

import abc
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from oribi.agents import Agent
from oribi.runtime import trajectories
from oribi.runtime.act import Unroll
from oribi.runtime.component import Component
from oribi.runtime.devices import Layout, share_size
from oribi.runtime.learn import WholeBatch
from oribi.runtime.metrics import Hyperparameters
from oribi.specs import Spec
from oribi.types import Trajectory, Tree

MOST_UPDATES_AT_ONCE = 100_000  # for one batch or one unroll. A signal is answered only between rounds.


class BatchSource(Component, abc.ABC):
    """Takes trajectories and gives batches. Every host's source must give as many, because they learn together."""

    unroll_length: int  # transitions in each unroll that it takes
    batch_length: int  # transitions in each unroll that it gives
    batches_at_once = 1  # how many of the agent's batches each that it gives holds
    fresh: bool  # whether it gives each step once, so that running statistics can be taken from its batches
    block_size: int | None = None  # the unrolls in each of the `Blocks` in which its batches' observations come, if so
    memory_use: dict[str, int]  # bytes that it will allocate, by what they are for

    @property
    def ready(self) -> bool:
        """Whether it holds enough for learning to begin."""
        return True

    def start(self, entropy: tuple[int, ...]) -> None:
        """Seeds its draws, before the first unroll."""

    def retune(self, agent: Agent) -> None:
        """Takes on the agent's present settings, before each round. Only those that are floats ever change."""
        self.steer(agent)

    def feed(self, unroll: Unroll, all_ready: bool, learn: Callable[[WholeBatch], jax.Array | None]) -> None:
        """Takes an unroll in, and calls `learn` on each batch that is due."""
        for batch in self.batches(unroll, all_ready):
            self.set_priorities(learn(batch))

    def flush(self, run_ends: bool, learn: Callable[[WholeBatch], jax.Array | None]) -> None:
        """Calls `learn` on whatever must not wait beyond the round that has just ended."""
        for batch in self.leftovers(run_ends):
            learn(batch)

    def steer(self, agent: Agent) -> None:
        """Hears the agent's settings before each round. Only those that are floats ever change."""

    @abc.abstractmethod
    def batches(self, unroll: Unroll, all_ready: bool) -> Iterator[WholeBatch]:
        """Takes an unroll in, and gives the batches that are due. `all_ready` is whether every host's is `ready`."""

    def leftovers(self, run_ends: bool) -> Iterator[WholeBatch]:
        """What must not wait beyond the round that has just ended."""
        return iter(())

    def set_priorities(self, priorities: jax.Array | None) -> None:
        """Takes the loss's priorities for the batch that was given last. The device may still be computing them."""

    def close(self) -> None:
        """Stops any thread of its own."""


def make_batch_source(
    agent: Agent, spec: Spec, dummy: Trajectory, layout: Layout, total_steps: int, hparams: Hyperparameters
) -> BatchSource:
    """The source that the agent's `replay` asks for. `dummy` is an unroll with the shapes that actors give."""
    replay = agent.replay()
    if replay is None:
        return QueueSource(agent, layout)
    from oribi.runtime.replay.buffer import ReplaySizes
    from oribi.runtime.replay.source import MixedSource, ReplaySource

    sizes = ReplaySizes(replay, agent.unroll_length, spec, dummy, layout.num_envs, layout.hosts.count)
    return (ReplaySource if replay.fraction is None else MixedSource)(agent, sizes, layout, total_steps, hparams)


_MOST_BLOCKS = 64  # in a batch or in an actor's unroll. Each takes a call to move, so more go through the host.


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
        if waiting == size:  # the usual case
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

    def __init__(self, agent: Agent, layout: Layout) -> None:
        self.unroll_length = self.batch_length = agent.unroll_length
        self.block_size, self.memory_use = _block_size(agent, layout), {}
        self._batch_size, self._stale_gradients = layout.batch_size, agent.stale_gradients
        self._equal_weights = np.broadcast_to(np.float32(1), layout.batch_size)
        self._queue = UnrollQueue()
        self._acting_params: Tree | None = None

    def batches(self, unroll: Unroll, all_ready: bool) -> Iterator[WholeBatch]:
        self._acting_params = unroll.snapshot.params if self._stale_gradients else None
        self._queue.put(unroll.trajectory)
        for trajectory in self._queue.take(self._batch_size):
            yield WholeBatch(trajectory, self._equal_weights, self._acting_params)

    def leftovers(self, run_ends: bool) -> Iterator[WholeBatch]:
        # A stale gradient is taken at one set of parameters, and the next round's unrolls have another.
        for rest in self._queue.take_rest() if run_ends or self._stale_gradients else ():
            yield WholeBatch(trajectories.pad(rest, self._batch_size), self._equal_weights, self._acting_params)


def _block_size(agent: Agent, layout: Layout) -> int | None:
    """The most unrolls that are never parted between an actor's device and the learner's."""
    _, minibatches = agent.passes()
    share = share_size(layout.batch_size, len(layout.placement.learner), minibatches)
    sizes = [layout.batch_size, share, *layout.unrolls_at_once]
    size = math.gcd(*sizes)
    return None if layout.placement.acts_on_host or max(sizes) > size * _MOST_BLOCKS else size

"""The seam between actors' unrolls and the learner's batches."""

import abc
from collections.abc import Iterator

import jax

from oribi.agents import Agent
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.component import Component
from oribi.runtime.learning.learn import WholeBatch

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

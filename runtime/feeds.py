"""From unrolls to updates: through a queue, or through replay."""

import math

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.agent import make_batch
from oribi.agents.replay.buffer import Keys, ReplayBuffer, ReplayLayout
from oribi.runtime import columns
from oribi.runtime.acting.actor_threads import Unroll
from oribi.runtime.learning.learner import Learner
from oribi.runtime.learning.update import reward_scale
from oribi.runtime.stopwatch import Stopwatch
from oribi.steps import Trajectory
from oribi.trees import Tree


def minibatch_width(agent: Agent, batch_width: int) -> int:
    return math.ceil(batch_width / agent.passes()[1])


class QueueFeed:
    """Cuts the stream of unrolls into batches, first in, first out."""

    ready = True

    def __init__(self, agent: Agent, learner: Learner, batch_width: int, rng: np.random.Generator) -> None:
        self._agent, self._learner, self._width, self._rng = agent, learner, batch_width, rng
        self._waiting: list[Trajectory] = []

    def add(self, unroll: Unroll, envs: np.ndarray, clock: np.ndarray, learn: bool) -> None:
        stale = unroll.snapshot.params if self._agent.stale_gradients else None
        self._waiting.append(unroll.trajectory)
        if sum(trajectory.num_unrolls for trajectory in self._waiting) >= self._width:
            joined = columns.join(self._waiting)
            starts = range(0, joined.num_unrolls, self._width)
            self._waiting = (
                [columns.take(joined, slice(i, i + self._width)) for i in starts] if len(starts) > 1 else [joined]
            )
            while self._waiting and self._waiting[0].num_unrolls == self._width:
                self._learn(self._waiting.pop(0), clock, stale)
        if stale is not None:  # One gradient has one set of parameters, so a batch cannot wait for the next unroll.
            self.flush(clock, stale)

    def flush(self, clock: np.ndarray, stale: Tree | None = None) -> None:
        """Learns from what is left, in a padded batch."""
        if self._waiting:
            self._learn(columns.pad(columns.join(self._waiting), self._width), clock, stale)
            self._waiting = []

    def _learn(self, batch: Trajectory, clock: np.ndarray, stale: Tree | None) -> None:
        batch = self._learner.prepare(batch)
        epochs, count = self._agent.passes()
        width = minibatch_width(self._agent, self._width)
        for epoch in range(epochs):
            for chosen in np.array_split(self._rng.permutation(self._width), count) if count > 1 else [None]:
                minibatch = batch if chosen is None else columns.pad(columns.take(batch, chosen), width)
                # Statistics change in the last epoch alone, which keeps the earlier ones true to `prepare`.
                self._learner.update(minibatch, clock, acting_params=stale, observe=epoch == epochs - 1)


class ReplayFeed:
    """Stores unrolls and trains a fixed number of steps for each, which also holds the actors back."""

    def __init__(
        self,
        agent: Agent,
        learner: Learner,
        batch_width: int,
        rng: np.random.Generator,
        layout: ReplayLayout,
        min_size: float,
        stopwatch: Stopwatch,
    ) -> None:
        self.buffer = ReplayBuffer(layout, rng)
        self._learner, self._width, self._min_size, self._stopwatch = learner, batch_width, min_size, stopwatch
        self._updates_per_step = layout.settings.ratio / (batch_width * agent.unroll_length)
        self._updates_due = 0.0
        self._unapplied: list[tuple[Keys, jax.Array | None]] = []
        self._prioritized = layout.settings.priority_exponent > 0
        self._first_priorities = jax.jit(
            lambda rewards, sequences: agent.first_priorities(
                make_batch(agent, sequences, reward_scale(agent, rewards))
            )
        )
        self._normalizes = agent.normalize_rewards

    @property
    def ready(self) -> bool:
        return self.buffer.has_seen(self._min_size)

    def add(self, unroll: Unroll, envs: np.ndarray, clock: np.ndarray, learn: bool) -> None:
        # Resets count too, so that every host makes the same number of updates.
        self._updates_due += learn * unroll.trajectory.valid.size * self._updates_per_step
        learning = self._updates_due >= 1
        while self._updates_due >= 1:
            self._updates_due -= 1
            batch, weights, keys = self.buffer.sample(self._width)
            self._note_replay_time()
            priorities = self._learner.update(batch, clock, weights=weights)
            self._stopwatch.lap("learn")
            # From here to the next update the device is busy, so priorities are applied one update late.
            self._apply_priorities()
            if priorities is not None and self._prioritized:
                self._unapplied.append((keys, priorities))
        if completed := self.buffer.add(envs, unroll.trajectory):
            rewards = jax.device_get(unroll.snapshot.rewards) if self._normalizes else None
            first = self._first_priorities(rewards, self.buffer.gather(completed, False)) if self._prioritized else None
            self._unapplied.append((completed, first))
        if not learning:
            self._apply_priorities()
        self._note_replay_time()

    def _apply_priorities(self) -> None:
        for keys, priorities in self._unapplied:
            values = None if priorities is None else np.asarray(priorities).ravel()[: len(keys.envs)]
            self.buffer.set_priorities(keys, values)
        self._unapplied = []

    def _note_replay_time(self) -> None:
        self._stopwatch.lap("overlapped replay" if self._learner.busy else "replay")

    def flush(self, clock: np.ndarray) -> None:
        """Nothing waits for a batch here."""

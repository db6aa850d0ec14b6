"""Batches drawn from replay."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.replay.buffer import Keys, ReplayBuffer
from oribi.agents.replay.sizes import ReplaySizes
from oribi.agents.settings import make_batch
from oribi.errors import OribiError
from oribi.networks import normalizer
from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.batching.source import MOST_UPDATES_AT_ONCE, BatchSource
from oribi.runtime.component import State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.learn import WholeBatch
from oribi.runtime.learning.statistics import reward_scale
from oribi.runtime.monitoring.progress import Clock
from oribi.runtime.steering import traced_agent
from oribi.steps import Trajectory
from oribi.trees import Tree


class ReplaySource(BatchSource):
    """Stores unrolls and gives a fixed number of batches for each, which also holds the actors back.

    Whatever can wait is done while the device is busy: priorities are applied one batch late, and an unroll is stored
    after the batches that it pays for.
    """

    fresh = False

    def __init__(self, agent: Agent, sizes: ReplaySizes, layout: Layout, total_steps: int, clock: Clock) -> None:
        if agent.stale_gradients:
            raise OribiError(
                f"{type(agent).__name__} has both replay() and stale_gradients, but replay does not keep the "
                "parameters that acted. Leave out one of them."
            )
        replay = sizes.replay
        self.unroll_length, self.batch_length = replay.period, replay.burn_in + agent.unroll_length
        self.memory_use = {"replay": sizes.bytes}
        self._agent, self._sizes, self.batches_at_once = agent, sizes, replay.batches_at_once
        self._batch_size = layout.batch_size * replay.batches_at_once
        self._min_size = min(replay.min_size, replay.capacity / 2, total_steps / 2) / layout.hosts.count
        self._most_envs = len(layout.actor_envs[0])
        self._tune(agent)
        self._batches_due = 0.0
        self._last_keys: Keys | None = None
        self._unapplied: list[tuple[Keys, jax.Array | None]] = []
        self._first_priorities = jax.jit(functools.partial(_first_priorities, agent))
        self._trace_first_priorities(self._most_envs, clock)

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        """It is allocated on first use, once the run is known to fit in memory."""
        return ReplayBuffer(self._sizes)

    @property
    def ready(self) -> bool:
        return self.buffer.has_seen(self._min_size)

    def start(self, entropy: tuple[int, ...]) -> None:
        self._rng = np.random.default_rng(entropy)

    def steer(self, agent: Agent) -> None:
        if agent is not self._tuned_to:
            self._tune(agent)
            self.buffer.retune(self._replay)

    def batches(self, unroll: Unroll, all_ready: bool) -> Iterator[WholeBatch]:
        if all_ready:  # Resets count as steps here, so that every host makes the same number of batches.
            self._batches_due += unroll.trajectory.valid.size * self._batches_per_step
        learning = self._batches_due >= 1
        while self._batches_due >= 1:
            self._batches_due -= 1
            trajectory, importance_weights, self._last_keys = self.buffer.sample(self._batch_size, self._rng)
            yield WholeBatch(trajectory, importance_weights)
        self._store(unroll)
        if not learning:
            self._apply_priorities()

    def set_priorities(self, priorities: jax.Array | None) -> None:
        self._apply_priorities()
        if priorities is not None and self._prioritized and self._last_keys:
            self._unapplied.append((self._last_keys, priorities))

    def get_state(self) -> State:
        return State(host_arrays=self.buffer.get_state())

    def set_state(self, stored: StoredState) -> None:
        arrays = self.buffer.get_state()
        if stored.read_host_arrays(into=arrays):
            self.buffer.set_state(arrays)
        else:
            del self.buffer  # The next use makes an empty one.

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        return {"replay_size": int(hosts.sum(self.buffer.size))}

    def _tune(self, agent: Agent) -> None:
        replay = agent.replay()
        assert replay is not None
        self._tuned_to, self._replay, self._prioritized = agent, replay, replay.priority_exponent > 0
        epochs, _ = agent.passes()
        self._batches_per_step = (replay.ratio or 0) / (self._batch_size * agent.unroll_length * epochs)
        if self._batches_per_step * self.batches_at_once * replay.period * self._most_envs > MOST_UPDATES_AT_ONCE:
            raise OribiError(
                f"A replay ratio of {replay.ratio:g} takes over {MOST_UPDATES_AT_ONCE:,} updates an unroll. Lower it."
            )

    def _store(self, unroll: Unroll) -> None:
        completed = self.buffer.add(unroll.envs, unroll.trajectory)
        if completed is None:
            return
        priorities = None
        if self._prioritized:
            moments = jax.device_get(unroll.snapshot.reward_moments) if self._agent.normalize_rewards else None
            sequences = self.buffer.gather(completed, observations=False)
            priorities = self._first_priorities(unroll.snapshot.clock, moments, sequences)
        self._unapplied.append((completed, priorities))

    def _apply_priorities(self) -> None:
        for keys, priorities in self._unapplied:
            # The learner's have an axis of devices, and end in those of any padding.
            values = None if priorities is None else np.asarray(priorities).ravel()[: len(keys.envs)]
            self.buffer.set_priorities(keys, values)
        self._unapplied = []

    def _trace_first_priorities(self, count: int, clock: Clock) -> None:
        sequences = trajectories.stretch(self._sizes.blank, self.batch_length, count)
        sequences = sequences._replace(steps=sequences.steps._replace(observation=None))
        moments = jax.eval_shape(normalizer.initial_moments) if self._agent.normalize_rewards else None
        priorities = jax.eval_shape(self._first_priorities, clock, moments, sequences)
        if priorities is not None and priorities.size != count:
            name = type(self._agent).__name__
            raise OribiError(f"{name}.first_priorities returned shape {priorities.shape}, but ({count},) is needed.")


def _first_priorities(agent: Agent, clock: Clock, reward_moments: Tree, sequences: Trajectory) -> jax.Array | None:
    agent = traced_agent(agent, clock)
    return agent.first_priorities(make_batch(agent, sequences, reward_scale(agent, reward_moments)))

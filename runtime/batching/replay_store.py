"""A replay buffer in a run: what enters it gets its first priorities from the agent."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.replay.buffer import Keys, ReplayBuffer
from oribi.agents.replay.frame_store import Frames
from oribi.agents.replay.sizes import ReplaySizes
from oribi.agents.settings import make_batch
from oribi.errors import OribiError
from oribi.networks import normalizer
from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.component import REPLAY, StoredState
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.statistics import reward_scale
from oribi.runtime.monitoring.progress import Clock
from oribi.runtime.steering import traced_agent
from oribi.steps import Trajectory
from oribi.trees import Tree


class ReplayStore:
    """Making one traces `first_priorities`, and allocates nothing. Only one thread at a time may use it."""

    def __init__(
        self,
        agent: Agent,
        sizes: ReplaySizes,
        layout: Layout,
        clock: Clock,
        frames: Callable[[], Frames] | None = None,
    ) -> None:
        self._agent, self._sizes, self._make_frames = agent, sizes, frames
        self._prioritized = sizes.replay.priority_exponent > 0
        platform = layout.placement.platform
        self._beside_the_learner = platform.cpu if platform.accelerated else None  # so as not to queue behind an update
        self._unapplied: list[tuple[Keys, jax.Array | None]] = []
        self._first_priorities = jax.jit(functools.partial(first_priorities, agent))
        sequences = trajectories.stretch(sizes.blank, sizes.sequence_steps - 1, len(layout.actor_envs[0]))
        moments = jax.eval_shape(normalizer.initial_moments) if agent.normalize_rewards else None
        jax.eval_shape(self._first_priorities, clock, moments, trajectories.without_observations(sequences))

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        """It is allocated on first use, once the run is known to fit in memory."""
        return ReplayBuffer(self._sizes, self._make_frames() if self._make_frames else None)

    def retune(self, agent: Agent) -> None:
        """Takes on the agent's present exponents."""
        replay = agent.replay()
        assert replay is not None
        self._prioritized = replay.priority_exponent > 0
        self.buffer.retune(replay)

    def add(self, unroll: Unroll) -> None:
        """The sequences that it completes can be drawn after the next `add` or `catch_up`."""
        self.catch_up()
        completed = self.buffer.add(unroll.envs, unroll.trajectory)
        if completed is None:
            return
        priorities = None
        if self._prioritized:
            moments = jax.device_get(unroll.snapshot.reward_moments) if self._agent.normalize_rewards else None
            arguments = unroll.snapshot.clock, moments, self.buffer.gather(completed, observations=False)
            if self._beside_the_learner:
                arguments = jax.device_put(arguments, self._beside_the_learner)
            priorities = self._first_priorities(*arguments)
        self._unapplied.append((completed, priorities))

    def catch_up(self) -> None:
        """Waits for the first priorities that are being computed, and applies them."""
        for keys, priorities in self._unapplied:
            self.buffer.set_priorities(keys, jax.device_get(priorities))
        self._unapplied = []

    def set_priorities(self, keys: Keys, priorities: np.ndarray) -> None:
        """Takes the learner's, which have an axis of devices and end in those of whatever else was in the batch."""
        if self._prioritized:
            self.buffer.set_priorities(keys, priorities.ravel()[: len(keys.envs)])

    def restore(self, stored: StoredState) -> None:
        """If the checkpoint has no sound replay, the buffer stays empty."""
        arrays = self.buffer.get_state()
        if stored.read_host_arrays(REPLAY, into=arrays):
            self.buffer.set_state(arrays)
        else:
            del self.buffer  # The next use makes an empty one.


def first_priorities(agent: Agent, clock: Clock, reward_moments: Tree, sequences: Trajectory) -> jax.Array | None:
    """`Agent.first_priorities` for sequences without their observations, as a pure function."""
    agent = traced_agent(agent, clock)
    priorities = agent.first_priorities(make_batch(agent, sequences, reward_scale(agent, reward_moments)))
    if priorities is not None and priorities.size != sequences.num_unrolls:
        raise OribiError(
            f"{type(agent).__name__}.first_priorities returned shape {priorities.shape}, "
            f"but ({sequences.num_unrolls},) is needed."
        )
    return priorities

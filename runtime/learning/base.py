"""What every learner does besides learning: it starts, saves and restores its state, and reports on its updates."""

import abc

import jax
import numpy as np

from oribi.agents import Agent
from oribi.networks.building import places
from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.keys import Stream, make_key
from oribi.runtime.learning import statistics
from oribi.runtime.learning.health import Health
from oribi.runtime.learning.metrics import MetricMeans
from oribi.runtime.learning.state import InitialState, LearnerState
from oribi.runtime.monitoring.stopwatch import Stopwatch, WaitingShare
from oribi.trees import Tree


class BaseLearner(Component, abc.ABC):
    """It has no state until `initialize` or `set_state`."""

    def __init__(self, agent: Agent, initial_state: InitialState) -> None:
        self.updates = 0  # skipped ones included
        self.stopwatch = Stopwatch()
        self._agent = agent
        self._health = Health()
        self._means, self._waiting_share = MetricMeans(), WaitingShare()
        self._lags: list[float] = []
        self._make_state, self.state_shapes = initial_state

    def initialize(self, seed: int, given: dict[places.Place, Tree] | None = None) -> None:
        """Takes on the state of a new run, with new parameters wherever none are given."""
        self._adopt(self._make_state(make_key(seed, Stream.LEARNER), given or {}))

    def params(self) -> Tree:
        """The current parameters, on one device. If the run has diverged, the last healthy ones."""
        return self._worth_keeping().params

    def reward_scale(self) -> float:
        """The present factor on the rewards."""
        return statistics.plain_reward_scale(self._agent.normalize_rewards, self._worth_keeping().rewards)

    def get_state(self) -> State:
        arrays = jax.tree.map(np.array, self._worth_keeping())
        numbers = {"updates": self.updates, "skipped_updates": self._health.skipped, "diverged": self._health.in_doubt}
        return State(numbers, arrays._asdict())

    def set_state(self, stored: StoredState) -> None:
        state = LearnerState(**stored.read_arrays(self.state_shapes._asdict()))
        self.updates, self._health = int(stored.numbers["updates"]), Health(int(stored.numbers["skipped_updates"]))
        self._adopt(state)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        means, self._means = self._means.means(), MetricMeans()
        lags, self._lags = self._lags, []
        return (
            {"updates": self.updates, "skipped_updates": self._health.skipped}
            | means
            | {"policy_lag": sum(lags) / max(len(lags), 1)}
            | {"learner_wait": self._waiting_share.take(self.stopwatch.seconds())}
        )

    @abc.abstractmethod
    def abandon_round(self) -> None:
        """Goes back to the end of the last round, because another host is lost and nothing since can finish."""

    @abc.abstractmethod
    def _adopt(self, state: LearnerState) -> None:
        """Takes on that state."""

    @abc.abstractmethod
    def _worth_keeping(self) -> LearnerState:
        """The state on one device. While its health is in doubt, it has the last healthy weights."""

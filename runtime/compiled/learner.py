"""The host's view of a learner that lives in a compiled loop."""

from collections.abc import Callable

import jax
import numpy as np

from oribi.agents import Agent
from oribi.runtime.compiled.learning import Account, Learning
from oribi.runtime.learning.base import BaseLearner
from oribi.runtime.learning.state import InitialState, LearnerState
from oribi.trees import Tree


class CompiledLearner(BaseLearner):
    """It holds the state only until training starts. From then on, `fetch` gives it."""

    fetch: Callable[[], Learning | None]

    def __init__(self, agent: Agent, initial_state: InitialState) -> None:
        super().__init__(agent, initial_state)
        self._first: LearnerState = self.state_shapes

    def first_learning(self) -> Learning:
        """The state as the loop takes it over."""
        state = self._first
        return Learning(state, (state.params, state.agent), np.uint32(self.updates % 2**32).view(np.int32), np.int32(0))

    def hear(self, accounts: Account) -> None:
        """Takes those of the rounds of one call."""
        sums = accounts.metrics.values.sum(0, dtype=np.float64)
        self._means.add_sums(dict(zip(accounts.metrics.names, sums.tolist(), strict=True)))
        self.updates += int(accounts.updates.sum())
        self._health.skipped += int(accounts.skipped.sum())
        self._health.skipped_in_a_row = int(accounts.skipped_in_a_row[-1])
        self._lags += accounts.lag.tolist()

    def check_health(self) -> None:
        """Raises if the run has diverged."""
        self._health.check()

    def params(self) -> Tree:
        return jax.device_put(super().params())

    def abandon_round(self) -> None:
        """A call that does not finish has changed nothing."""

    def _adopt(self, state: LearnerState) -> None:
        self._first = jax.device_get(state)

    def _worth_keeping(self) -> LearnerState:
        if (learning := self.fetch()) is None:
            return self._first
        params, agent = learning.healthy
        return learning.state._replace(params=params, agent=agent) if self._health.in_doubt else learning.state

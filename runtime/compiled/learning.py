"""Learning inside the compiled loop, with the accounts that the host keeps for other learners."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oribi.agents import Agent
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.learning import statistics
from oribi.runtime.learning.chunks import Chunking
from oribi.runtime.learning.devices import share_size
from oribi.runtime.learning.learn import WholeBatch, learn
from oribi.runtime.learning.metrics import COUNT, FINITE, Metrics
from oribi.runtime.learning.state import LearnerState
from oribi.runtime.monitoring.progress import Clock
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class Learning(NamedTuple):
    """The same on every device."""

    state: LearnerState
    healthy: Tree  # the last parameters and agent's state at which a finite gradient was taken
    updates: Array  # skipped ones included. It may wrap around, so only differences count.
    skipped_in_a_row: Array


class Account(NamedTuple):
    """Sums over one round."""

    metrics: Metrics  # each update's means times its transitions, which `COUNT` adds up
    updates: Array
    skipped: Array
    lag: Array  # in updates
    skipped_in_a_row: Array  # at its end


class Updating:
    """Pure functions of `Learning`."""

    def __init__(self, agent: Agent, model: BuiltModel, fresh: bool, batches_at_once: int, chunking: Chunking) -> None:
        self._agent, self._model, self._fresh = agent, model, fresh
        self._minibatches = agent.passes()[1] * batches_at_once
        # Under jit, `blank_account` and `learn` share one trace.
        self._learn = jax.jit(
            functools.partial(learn, agent, model, fresh=fresh, minibatches=self._minibatches, chunking=chunking)
        )

    def blank_account(self, state: LearnerState, batch: WholeBatch, clock: Clock) -> Account:
        """Zeros, for batches like this one."""
        _, metrics, _ = jax.eval_shape(lambda batch: self._learn(state, self._padded(batch), clock), batch)
        zero = jnp.zeros((), jnp.int32)
        return Account(Metrics(metrics.names, jnp.zeros(len(metrics.names))), zero, zero, zero, zero)

    def observe(self, learning: Learning, unroll: Trajectory) -> Learning:
        """Takes running statistics from an unroll, unless `learn` does from its batches."""
        if self._fresh:
            return learning
        state = learning.state
        moments = statistics.observe_observations(self._model, state.params["normalizer"], unroll)
        rewards = statistics.observe_rewards(self._agent, state.rewards, unroll)
        return learning._replace(state=state._replace(rewards=rewards, params=state.params | {"normalizer": moments}))

    def learn(
        self, learning: Learning, account: Account, batch: WholeBatch, clock: Clock, active: Array
    ) -> tuple[Learning, Account, Array | None]:
        """A batch's updates, and its priorities. Unless the run is `active`, the batch has no valid step."""
        state, metrics, priorities = self._learn(learning.state, self._padded(batch), clock)
        by_name = Metrics(metrics.names, metrics.values.T).unstack()
        skipped, applied = active & (by_name[FINITE] == 0), (by_name[FINITE] > 0) & (by_name[COUNT] > 0)
        since_last_applied = applied[::-1].cumsum()[::-1] == 0
        in_a_row = jnp.where(applied.any(), 0, learning.skipped_in_a_row) + (skipped & since_last_applied).sum()
        tested = batch.acting_params or learning.state.params, learning.state.agent
        healthy = jax.tree.map(functools.partial(jnp.where, applied[0]), tested, learning.healthy)
        updates = active * len(applied)
        weighted = metrics.values.at[:, metrics.names.index(COUNT)].set(1.0) * by_name[COUNT][:, None]
        sums = Metrics(metrics.names, account.metrics.values + jnp.where(applied[:, None], weighted, 0.0).sum(0))
        return (
            Learning(state, healthy, learning.updates + updates, in_a_row),
            account._replace(metrics=sums, updates=account.updates + updates, skipped=account.skipped + skipped.sum()),
            None if priorities is None else priorities[: batch.trajectory.num_unrolls],
        )

    def _padded(self, batch: WholeBatch) -> WholeBatch:
        size = share_size(batch.trajectory.num_unrolls, 1, self._minibatches)
        weights = jnp.pad(batch.importance_weights, (0, size - batch.trajectory.num_unrolls))
        return WholeBatch(trajectories.pad(batch.trajectory, size), weights, batch.acting_params)

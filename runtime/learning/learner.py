"""The learner of batches from the host: it holds the state on the devices, and starts `learn` on each batch."""

import functools

import jax
import numpy as np

from oribi.agents import Agent
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Snapshot, Unroll
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.placement import first_replica
from oribi.runtime.learning import chunks, statistics
from oribi.runtime.learning.base import BaseLearner
from oribi.runtime.learning.devices import LearnerDevices
from oribi.runtime.learning.learn import WholeBatch, learn
from oribi.runtime.learning.metrics import COUNT, FINITE, Metrics, by_update
from oribi.runtime.learning.state import LearnerState, compile_initial_state
from oribi.runtime.monitoring.progress import Clock
from oribi.steps import Trajectory
from oribi.trees import Tree


class Learner(BaseLearner):
    """Making one traces `learn` on `blank_batch`, so that a shape error comes before any env steps.

    With `fresh_batches`, running statistics are taken from the batches. Without, they are taken from each unroll as
    it arrives.
    """

    _state: LearnerState

    def __init__(
        self,
        agent: Agent,
        model: BuiltModel,
        layout: Layout,
        blank_batch: Trajectory,
        first_clock: Clock,
        *,
        fresh_batches: bool,
        jit: bool,
    ) -> None:
        super().__init__(agent, compile_initial_state(agent, model))
        self._blank_batch, self._first_clock, self._jit = blank_batch, first_clock, jit
        self._devices, self._hosts = LearnerDevices(layout.placement, jit), layout.hosts
        self._epochs, minibatches = agent.passes()
        self._minibatches = minibatches * blank_batch.num_unrolls // layout.batch_size  # It may hold several batches.
        self._most_envs, self._normalizes = len(layout.actor_envs[0]), model.normalizer.active
        self._observes_unrolls = not fresh_batches and (agent.normalize_rewards or self._normalizes)
        chunking = chunks.choose_chunking(layout.placement.platform, model)
        # Only the optimiser's state is donated, because actors and policies hold on to the parameters. On several hosts
        # not even that: an update may never finish, and the state before it must then be saved.
        self._learn = self._devices.map(
            functools.partial(_learn_apart, agent, model, fresh_batches, self._minibatches, chunking),
            in_axes=(None, None, WholeBatch(0, 0, None), None),  # type: ignore[arg-type]
            out_axes=(None, None, 0),
            donated=(1,) if layout.hosts.count == 1 else (),
        )
        self._observe = self._devices.map(functools.partial(_observe, agent, model), (None, None, 0), None)
        self._in_flight: tuple[Metrics, LearnerState] | None = None  # with the state that it takes a gradient at
        self._statistics_in_flight: Tree = None
        self._healthy: LearnerState | None = None
        shapes = self._devices.replicated_shapes(self.state_shapes)
        jax.eval_shape(self._learn, *self._arguments(shapes, self._blank(shapes), first_clock))

    def warm_up(self) -> None:
        """Compiles, by learning from a batch with no valid step, which changes nothing."""
        if not self._jit:
            return
        arguments = self._arguments(self._state, self._blank(self._state), self._first_clock)
        self._state, _, _ = self._hosts.together(lambda: jax.block_until_ready(self._learn(*arguments)))
        self._settled = self._state, self.updates

    def observe(self, unroll: Unroll) -> None:
        """Notes an unroll as it arrives."""
        self._lags.append(self.updates - unroll.snapshot.updates)
        if not self._observes_unrolls:
            return
        state, steps = self._state, unroll.trajectory.steps
        steps = steps if self._normalizes else steps._replace(observation=None)
        padded = trajectories.pad(Trajectory(steps, {}, None), self._most_envs)
        shares, _ = self._devices.send(self._devices.shard(padded))
        self._wait_for_statistics()  # for the same reason as in `learn`
        rewards, moments = self._hosts.together(
            lambda: self._observe(state.rewards, state.params["normalizer"], shares)
        )
        self._state = state._replace(rewards=rewards, params=state.params | {"normalizer": moments})
        self._statistics_in_flight = rewards, moments

    def learn(self, batch: WholeBatch, clock: Clock) -> jax.Array | None:
        """Starts the batch's updates and returns its priorities, `[devices, share]`, without waiting for them."""
        self._time_batching()
        self._health.check()
        arguments = self._arguments(self._state, batch, clock)
        tested = self._state._replace(params=batch.acting_params or self._state.params, optimizer=None)
        self._state, metrics, priorities = self._hosts.together(lambda: self._learn(*arguments))
        self.updates += self._epochs * self._minibatches
        self._wait_for_previous()  # An unbounded queue of collectives deadlocks on CPU devices.
        self._in_flight = metrics, tested
        return priorities

    def end_round(self, last: bool) -> None:
        """The latest batch stays in flight while the next is made, unless a host could be lost meanwhile."""
        self._time_batching()
        if last or self._hosts.count > 1:
            self._wait_for_previous()
            self._wait_for_statistics()
            self._settled = self._state, self.updates
            self._health.check()

    def abandon_round(self) -> None:
        self._state, self.updates = self._settled
        self._in_flight = self._statistics_in_flight = None

    def snapshot(self, clock: Clock) -> Snapshot:
        """What actors need. Later updates do not change it."""
        return Snapshot(self._state.params, self._state.rewards, self.updates, clock)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        self._wait_for_previous()
        return super().take_metrics(hosts)

    def _adopt(self, state: LearnerState) -> None:
        self._state = self._devices.replicate(state)
        self._settled = self._state, self.updates

    def _worth_keeping(self) -> LearnerState:
        self._wait_for_previous()
        state = self._state
        if self._health.in_doubt and self._healthy:
            state = state._replace(params=self._healthy.params, agent=self._healthy.agent)
        return first_replica(state)

    def _blank(self, state: LearnerState) -> WholeBatch:
        acting_params = state.params if self._agent.stale_gradients else None
        return WholeBatch(self._blank_batch, np.ones(self._blank_batch.num_unrolls), acting_params)

    def _arguments(self, state: LearnerState, batch: WholeBatch, clock: Clock) -> tuple[Tree, ...]:
        """Those of `_learn_apart`, with the batch in shares and on its way to the devices."""
        shares = self._devices.shard(batch.trajectory, multiple=self._minibatches)
        devices, _, unrolls = shares.steps.first.shape
        weights = np.zeros(devices * unrolls, np.float32)
        weights[: batch.trajectory.num_unrolls] = batch.importance_weights
        (shares, weights), clock = self._devices.send((shares, weights.reshape(devices, unrolls)), clock)
        return state._replace(optimizer=None), state.optimizer, WholeBatch(shares, weights, batch.acting_params), clock

    def _time_batching(self) -> None:
        """Between two calls of the learner, its thread makes batches."""
        busy = self._in_flight is not None and not self._in_flight[0].values.is_ready()
        self.stopwatch.lap("overlapped batching" if busy else "batching")

    def _wait_for_previous(self) -> None:
        if self._in_flight is None:
            return
        (metrics, tested), self._in_flight = self._in_flight, None
        updates = self._hosts.together(lambda: by_update(metrics))
        if updates[0][FINITE] and updates[0][COUNT]:
            self._healthy = tested
        for update in updates:
            self._health.add(update)
            if update[FINITE]:
                self._means.add(update)
        self.stopwatch.lap("learn")

    def _wait_for_statistics(self) -> None:
        if (statistics := self._statistics_in_flight) is not None:
            self._hosts.together(lambda: jax.block_until_ready(statistics))


def _learn_apart(
    agent: Agent,
    model: BuiltModel,
    fresh: bool,
    minibatches: int,
    chunking: chunks.Chunking,
    state: LearnerState,
    optimizer: Tree,
    batch: WholeBatch,
    clock: Clock,
) -> tuple[LearnerState, Metrics, jax.Array | None]:
    """`learn`, with the optimiser's state as an argument of its own so that it can be donated."""
    state = state._replace(optimizer=optimizer)
    return learn(agent, model, state, batch, clock, fresh=fresh, minibatches=minibatches, chunking=chunking)


def _observe(
    agent: Agent, model: BuiltModel, rewards: Tree, observations: Tree, share: Trajectory
) -> tuple[Tree, Tree]:
    return statistics.observe_rewards(agent, rewards, share), statistics.observe_observations(
        model, observations, share
    )

"""Telling a run that has diverged from one that skips an update now and then.

An update can be finite and still ruin the weights, which only the next one shows. So weights count as healthy once a
finite gradient has been taken at them.

What every learner does besides learning: it starts, saves and restores its state, and reports on its updates.

The learner of batches from the host: it holds the state on the devices, and starts `learn` on each batch.
"""

import abc
import dataclasses
import functools

import jax
import numpy as np

from oribi.agents import Agent
from oribi.errors import RunFailed
from oribi.networks import parts as places
from oribi.networks.built_model import BuiltModel
from oribi.runtime import gradient as chunks
from oribi.runtime import gradient as statistics
from oribi.runtime import trajectories
from oribi.runtime.act import Snapshot, Unroll
from oribi.runtime.component import Component, State, StoredState, Stream, make_key
from oribi.runtime.devices import Layout, LearnerDevices, first_replica
from oribi.runtime.gradient import InitialState, LearnerState, compile_initial_state
from oribi.runtime.hosts import Hosts
from oribi.runtime.learn import WholeBatch, learn
from oribi.runtime.metrics import (
    COUNT,
    FINITE,
    Hyperparameters,
    MetricMeans,
    Metrics,
    Stopwatch,
    WaitingShare,
    by_update,
)
from oribi.types import Trajectory, Tree

MOST_SKIPPED_IN_A_ROW = 20


@dataclasses.dataclass
class Health:
    """Counts of the updates that were not finite."""

    skipped: int = 0
    skipped_in_a_row: int = 0

    @property
    def in_doubt(self) -> bool:
        """Whether the latest update was not finite."""
        return self.skipped_in_a_row > 0

    def add(self, update: dict[str, float]) -> None:
        """Takes the metrics of one update."""
        if not update[FINITE]:
            self.skipped += 1
            self.skipped_in_a_row += 1
        elif update[COUNT]:
            self.skipped_in_a_row = 0

    def check(self) -> None:
        """Raises if the run has diverged."""
        if self.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise RunFailed(
                f"{MOST_SKIPPED_IN_A_ROW} updates in a row were not finite. The run keeps its last healthy weights, "
                "and can resume with a lower learning_rate. If that does not help, set normalize_rewards, or look "
                "for NaN in the network with jit=False."
            )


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


class Learner(BaseLearner):
    """Making one traces `learn` on `dummy_batch`, so that a shape error comes before any env steps.

    With `fresh_batches`, running statistics are taken from the batches. Without, they are taken from each unroll as
    it arrives.
    """

    _state: LearnerState

    def __init__(
        self,
        agent: Agent,
        model: BuiltModel,
        layout: Layout,
        dummy_batch: Trajectory,
        first_hparams: Hyperparameters,
        *,
        fresh_batches: bool,
        jit: bool,
    ) -> None:
        super().__init__(agent, compile_initial_state(agent, model))
        self._dummy_batch, self._first_hparams, self._jit = dummy_batch, first_hparams, jit
        self._devices, self._hosts = LearnerDevices(layout.placement, jit), layout.hosts
        self._epochs, minibatches = agent.passes()
        self._minibatches = minibatches * dummy_batch.num_unrolls // layout.batch_size  # It may hold several batches.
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
        jax.eval_shape(self._learn, *self._arguments(shapes, self._dummy(shapes), first_hparams))

    def warm_up(self) -> None:
        """Compiles, by learning from a batch with no valid step, which changes nothing."""
        if not self._jit:
            return
        arguments = self._arguments(self._state, self._dummy(self._state), self._first_hparams)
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

    def learn(self, batch: WholeBatch, hparams: Hyperparameters) -> jax.Array | None:
        """Starts the batch's updates and returns its priorities, `[devices, share]`, without waiting for them."""
        self._time_batching()
        self._health.check()
        arguments = self._arguments(self._state, batch, hparams)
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

    def snapshot(self, hparams: Hyperparameters) -> Snapshot:
        """What actors need. Later updates do not change it."""
        return Snapshot(self._state.params, self._state.rewards, self.updates, hparams)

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

    def _dummy(self, state: LearnerState) -> WholeBatch:
        acting_params = state.params if self._agent.stale_gradients else None
        return WholeBatch(self._dummy_batch, np.ones(self._dummy_batch.num_unrolls), acting_params)

    def _arguments(self, state: LearnerState, batch: WholeBatch, hparams: Hyperparameters) -> tuple[Tree, ...]:
        """Those of `_learn_apart`, with the batch in shares and on its way to the devices."""
        shares = self._devices.shard(batch.trajectory, multiple=self._minibatches)
        devices, _, unrolls = shares.steps.first.shape
        weights = np.zeros(devices * unrolls, np.float32)
        weights[: batch.trajectory.num_unrolls] = batch.importance_weights
        (shares, weights), hparams = self._devices.send((shares, weights.reshape(devices, unrolls)), hparams)
        return (
            state._replace(optimizer=None),
            state.optimizer,
            WholeBatch(shares, weights, batch.acting_params),
            hparams,
        )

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
    hparams: Hyperparameters,
) -> tuple[LearnerState, Metrics, jax.Array | None]:
    """`learn`, with the optimiser's state as an argument of its own so that it can be donated."""
    state = state._replace(optimizer=optimizer)
    return learn(agent, model, state, batch, hparams, fresh=fresh, minibatches=minibatches, chunking=chunking)


def _observe(
    agent: Agent, model: BuiltModel, rewards: Tree, observations: Tree, share: Trajectory
) -> tuple[Tree, Tree]:
    return statistics.observe_rewards(agent, rewards, share), statistics.observe_observations(
        model, observations, share
    )

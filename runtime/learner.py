"""The learner as the host sees it: its state, its health and its metrics.

`BaseLearner` starts, saves and restores the state, and adds up the metric sums of `learn`. `Learner` is that of the
host loop, which sends each batch to the devices. The compiled loop has one that only reads a log.

An update can be finite and still ruin the weights, which only the next update shows. So weights count as healthy once
a finite gradient has been taken at them. While updates are being skipped, the last healthy weights are saved.
"""

import abc
import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from oribi.agents import Agent
from oribi.errors import RunFailed
from oribi.networks.built_model import BuiltModel
from oribi.networks.parts import ParamPath
from oribi.runtime import trajectories
from oribi.runtime.act import Snapshot, Unroll
from oribi.runtime.component import Component, State, StoredState, Stream, make_key
from oribi.runtime.devices import Layout, LearnerDevices, first_replica, share_size
from oribi.runtime.gradient import Chunking, choose_chunking
from oribi.runtime.hosts import Hosts
from oribi.runtime.hyperparameters import Hyperparameters
from oribi.runtime.learn import (
    InitialState,
    LearnerState,
    WholeBatch,
    compile_initial_state,
    learn,
    plain_reward_scale,
    update_statistics,
)
from oribi.runtime.metrics import (
    COUNT,
    FIRST_APPLIED,
    SKIPPED,
    SKIPPED_AT_THE_END,
    Metrics,
    Stopwatch,
    WaitingShare,
    mean_metrics,
)
from oribi.runtime.reuse import reusable, without_floats
from oribi.types import Trajectory, Tree

MOST_SKIPPED_IN_A_ROW = 20  # A run has then diverged.


def count_skipped_in_a_row(before: Any, sums: Mapping[str, Any]) -> Any:
    """The updates skipped since the last applied one, after a batch with those metric sums. It takes arrays too."""
    return before * (sums[COUNT] == 0) + sums[SKIPPED_AT_THE_END]


class BaseLearner(Component, abc.ABC):
    """What the learners of both loops share. A learner has no state until `initialize` or `set_state`."""

    def __init__(self, agent: Agent, initial_state: InitialState) -> None:
        self.updates = 0  # skipped ones included
        self.skipped_in_a_row = 0
        self.stopwatch = Stopwatch()
        self._agent = agent
        self._make_state, self.state_shapes = initial_state
        self._skipped = 0
        self._sums: Counter[str] = Counter()  # since the last report, as are the lags
        self._lags: list[float] = []
        self._waiting_share = WaitingShare()

    def initialize(self, seed: int, given: dict[ParamPath, Tree] | None = None) -> None:
        """Takes on the state of a new run, with new parameters wherever none are given."""
        self._adopt(self._make_state(make_key(seed, Stream.LEARNER), given or {}))

    def params(self) -> Tree:
        """The current parameters, on one device. If the run has diverged, the last healthy ones."""
        return self._state_to_keep().params

    def reward_scale(self, agent: Agent) -> float:
        """The present factor on the rewards, given the agent with its present settings."""
        return plain_reward_scale(agent, self._state_to_keep().rewards)

    def divergence(self) -> RunFailed | None:
        """The failure of the run, if it has diverged."""
        if self.skipped_in_a_row < MOST_SKIPPED_IN_A_ROW:
            return None
        return RunFailed(
            f"{MOST_SKIPPED_IN_A_ROW} updates in a row were not finite. The run keeps its last healthy weights, "
            "and can resume with a lower learning_rate. If that does not help, set normalize_rewards, or look "
            "for NaN in the network with jit=False."
        )

    def get_state(self) -> State:
        arrays = jax.tree.map(np.array, self._state_to_keep())
        numbers = {"updates": self.updates, "skipped_updates": self._skipped, "diverged": self.skipped_in_a_row > 0}
        return State(numbers, arrays._asdict())

    def set_state(self, stored: StoredState) -> None:
        state = LearnerState(**stored.read_arrays(self.state_shapes._asdict()))
        self.updates, self._skipped = int(stored.numbers["updates"]), int(stored.numbers["skipped_updates"])
        self.skipped_in_a_row = 0
        self._adopt(state)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        sums, self._sums = self._sums, Counter()
        lags, self._lags = self._lags, []
        return (
            {"updates": self.updates, "skipped_updates": self._skipped}
            | mean_metrics(sums)
            | {"policy_lag": sum(lags) / max(len(lags), 1)}
            | {"learner_wait": self._waiting_share.take(self.stopwatch.seconds())}
        )

    def abandon_round(self) -> None:
        """Goes back to the end of the last round, because another host is lost and nothing since can finish."""

    def _add_sums(self, sums: dict[str, float]) -> None:
        self._sums.update(sums)
        self._skipped += int(sums[SKIPPED])

    def _state_to_keep(self) -> LearnerState:
        """The state on one device, with the last healthy weights while updates are being skipped."""
        state, healthy = self._latest()
        return state._replace(params=healthy[0], agent=healthy[1]) if self.skipped_in_a_row and healthy else state

    @abc.abstractmethod
    def _adopt(self, state: LearnerState) -> None:
        """Takes on that state."""

    @abc.abstractmethod
    def _latest(self) -> tuple[LearnerState, Tree | None]:
        """The present state, and the last healthy parameters and agent's state if there are any, on one device."""


class Learner(BaseLearner):
    """The learner of the host loop. It holds the state on the devices, and starts `learn` there on each batch.

    Making one traces `learn` on `dummy_batch`, so that a shape error comes before any env steps. With `fresh_batches`,
    running statistics are taken from the batches. Without, they are taken from each unroll as it arrives.

    It keeps the healthy weights by reference. Passing them through `learn`, as the compiled loop does, copies
    them in every call, which makes IMPALA's learning on CartPole about 5% slower on a CPU.
    """

    _state: LearnerState

    def __init__(
        self,
        agent: Agent,
        model: BuiltModel,
        layout: Layout,
        dummy_batch: Trajectory,
        hparams: Hyperparameters,
        *,
        fresh_batches: bool,
        jit: bool,
    ) -> None:
        template = without_floats(agent)
        super().__init__(agent, compile_initial_state(template, model))
        self._dummy_batch, self._jit, self._hosts = dummy_batch, jit, layout.hosts
        self._devices, self._num_devices = LearnerDevices(layout.placement, jit), len(layout.placement.learner)
        self._epochs, minibatches = agent.passes()
        self._minibatches = minibatches * dummy_batch.num_unrolls // layout.batch_size  # It may hold several batches.
        self._most_envs, self._normalizes = len(layout.actor_envs[0]), model.normalizer.active
        self._observes_unrolls = not fresh_batches and (agent.normalize_rewards or self._normalizes)
        chunking = choose_chunking(layout.placement.platform, model)
        self._learn = _map_learn(
            template, model, self._devices, fresh_batches, self._minibatches, chunking, layout.hosts.count == 1
        )
        self._update_statistics = _map_update_statistics(template, model, self._devices)
        self._in_flight: tuple[Metrics, Tree] | None = None  # with the weights that it takes its first gradient at
        self._statistics_in_flight: Tree = None
        self._healthy: Tree | None = None
        shapes = self._devices.replicated_shapes(self.state_shapes)
        jax.eval_shape(self._learn, *self._arguments(shapes, self._dummy(shapes), hparams))

    def warm_up(self, hparams: Hyperparameters) -> None:
        """Compiles, by learning from a batch with no valid step, which changes nothing."""
        if not self._jit:
            return
        arguments = self._arguments(self._state, self._dummy(self._state), hparams)
        self._state, _, _ = self._hosts.together(lambda: jax.block_until_ready(self._learn(*arguments)))
        self._settled = self._state, self.updates

    def observe(self, unroll: Unroll) -> None:
        """Notes an unroll's policy lag as it arrives, and adds it to the running statistics unless its batch will."""
        self._lags.append(self.updates - unroll.snapshot.updates)
        if not self._observes_unrolls:
            return
        steps = unroll.trajectory.steps
        steps = steps if self._normalizes else steps._replace(observation=None)
        padded = trajectories.pad(Trajectory(steps, {}, None), self._most_envs)
        shares, _ = self._devices.send(self._devices.shard(padded))
        self._wait_for_statistics()  # for the same reason as in `learn`
        statistics = self._hosts.together(lambda: self._update_statistics(self._state.statistics, shares))
        self._state, self._statistics_in_flight = self._state.with_statistics(*statistics), statistics

    def learn(self, batch: WholeBatch, hparams: Hyperparameters) -> jax.Array | None:
        """Starts the batch's updates and returns its priorities, `[devices, share]`, without waiting for them."""
        self._time_batching()
        self._check_health()
        arguments = self._arguments(self._state, batch, hparams)
        tested = batch.acting_params or self._state.params, self._state.agent
        self._state, sums, priorities = self._hosts.together(lambda: self._learn(*arguments))
        self.updates += self._epochs * self._minibatches
        self._wait_for_previous()  # An unbounded queue of collectives deadlocks on CPU devices.
        self._in_flight = sums, tested
        return priorities

    def end_round(self, last: bool) -> None:
        """Ends a round. The latest batch stays in flight while the next is made, unless a host could be lost."""
        self._time_batching()
        if last or self._hosts.count > 1:
            self._wait_for_previous()
            self._wait_for_statistics()
            self._settled = self._state, self.updates
            self._check_health()

    def abandon_round(self) -> None:
        self._state, self.updates = self._settled
        self._in_flight = self._statistics_in_flight = None

    def snapshot(self, hparams: Hyperparameters) -> Snapshot:
        """What actors need of the learner. Later updates do not change it."""
        return Snapshot(self._state.params, self._state.rewards, self.updates, hparams)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        self._wait_for_previous()
        return super().take_metrics(hosts)

    def _adopt(self, state: LearnerState) -> None:
        self._state = self._devices.replicate(state)
        self._settled = self._state, self.updates

    def _latest(self) -> tuple[LearnerState, Tree | None]:
        self._wait_for_previous()
        return first_replica((self._state, self._healthy if self.skipped_in_a_row else None))

    def _dummy(self, state: LearnerState) -> WholeBatch:
        acting_params = state.params if self._agent.stale_gradients else None
        return WholeBatch(self._dummy_batch, np.ones(self._dummy_batch.num_unrolls), acting_params)

    def _arguments(self, state: LearnerState, batch: WholeBatch, hparams: Hyperparameters) -> tuple[Tree, ...]:
        """The arguments for `_map_learn`'s function, with the batch in shares and on its way to the devices."""
        devices, unrolls = self._num_devices, batch.trajectory.num_unrolls
        batch = WholeBatch(
            batch.trajectory, np.full(unrolls, batch.importance_weights, np.float32), batch.acting_params
        )
        trajectory, weights, acting_params = batch.padded(devices * share_size(unrolls, devices, self._minibatches))
        shares = self._devices.shard(trajectory), weights.reshape(devices, -1)
        (trajectory, weights), hparams = self._devices.send(shares, hparams)
        return state._replace(optimizer=None), state.optimizer, WholeBatch(trajectory, weights, acting_params), hparams

    def _check_health(self) -> None:
        if failure := self.divergence():
            raise failure

    def _time_batching(self) -> None:
        """Charges the time since the last call of the learner, in which its thread has made batches."""
        busy = self._in_flight is not None and not self._in_flight[0].values.is_ready()
        self.stopwatch.lap("overlapped batching" if busy else "batching")

    def _wait_for_previous(self) -> None:
        if self._in_flight is None:
            return
        (on_device, tested), self._in_flight = self._in_flight, None
        sums = self._hosts.together(on_device.fetch)
        if sums[FIRST_APPLIED]:
            self._healthy = tested
        self.skipped_in_a_row = int(count_skipped_in_a_row(self.skipped_in_a_row, sums))
        self._add_sums(sums)
        self.stopwatch.lap("learn")

    def _wait_for_statistics(self) -> None:
        if (statistics := self._statistics_in_flight) is not None:
            self._hosts.together(lambda: jax.block_until_ready(statistics))


@reusable
def _map_learn(
    agent: Agent,
    model: BuiltModel,
    devices: LearnerDevices,
    fresh: bool,
    minibatches: int,
    chunking: Chunking,
    one_host: bool,
) -> Any:
    """`learn` on all devices, with the optimiser's state as an argument of its own so that it can be donated.

    The rest is not donated, because actors and policies hold on to the parameters. On several hosts nothing is: an
    update may never finish, and the state before it must then be saved.
    """

    def learn_share(state: LearnerState, optimizer: Tree, batch: WholeBatch, hparams: Hyperparameters) -> Tree:
        state = state._replace(optimizer=optimizer)
        return learn(agent, model, state, batch, hparams, fresh=fresh, minibatches=minibatches, chunking=chunking)

    in_axes = None, None, WholeBatch(0, 0, None), None  # type: ignore[arg-type]
    return devices.map(learn_share, in_axes, out_axes=(None, None, 0), donated=(1,) if one_host else ())


@reusable
def _map_update_statistics(agent: Agent, model: BuiltModel, devices: LearnerDevices) -> Any:
    return devices.map(functools.partial(update_statistics, agent, model), in_axes=(None, 0), out_axes=None)

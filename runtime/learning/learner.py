"""The learner: it holds the state on the devices, and starts `learn` on each batch."""

import functools

import jax
import numpy as np

from oribi.agents import Agent
from oribi.networks.building import places
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Snapshot, Unroll
from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.placement import first_replica
from oribi.runtime.keys import Stream, make_key
from oribi.runtime.learning import chunks, statistics
from oribi.runtime.learning.devices import LearnerDevices
from oribi.runtime.learning.health import Health
from oribi.runtime.learning.learn import WholeBatch, learn
from oribi.runtime.learning.metrics import FINITE, MetricMeans, Metrics, by_update
from oribi.runtime.learning.state import LearnerState, compile_initial_state
from oribi.runtime.monitoring.progress import Clock
from oribi.runtime.monitoring.stopwatch import Stopwatch, WaitingShare
from oribi.steps import Trajectory
from oribi.trees import Tree


class Learner(Component):
    """Making one traces `learn` on `blank_batch`, so that a shape error comes before any env steps.

    It has no state until `initialize` or `set_state`. With `fresh_batches`, running statistics are taken from the
    batches. Without, they are taken from each unroll as it arrives.
    """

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
        self._agent, self._blank_batch, self._jit = agent, blank_batch, jit
        self._first_clock = first_clock
        self._devices = LearnerDevices(layout.placement, jit)
        self._epochs, minibatches = agent.passes()
        self._minibatches = minibatches * blank_batch.num_unrolls // layout.batch_size  # It may hold several batches.
        self._most_envs = len(layout.actor_envs[0])
        self._observes_unrolls = not fresh_batches and (agent.normalize_rewards or model.normalizer.active)
        chunk_pixels = None if layout.placement.platform.accelerated else chunks.CPU_CHUNK_PIXELS
        self._hosts = layout.hosts
        # Only the optimiser's state is donated, because actors and policies hold on to the parameters. On several hosts
        # not even that: an update may never finish, and the state before it must then be saved.
        self._learn = self._devices.map(
            functools.partial(_learn_apart, agent, model, fresh_batches, self._minibatches, chunk_pixels),
            in_axes=(None, None, WholeBatch(0, 0, None), None),  # type: ignore[arg-type]
            out_axes=(None, None, 0),
            donated=(1,) if layout.hosts.count == 1 else (),
        )
        self._observe = self._devices.map(functools.partial(_observe, agent, model), (None, None, 0), None)

        self.updates = 0  # skipped ones included
        self.stopwatch = Stopwatch()
        self._health = Health()
        self._in_flight: tuple[Metrics, LearnerState] | None = None  # with the state that it takes a gradient at
        self._means, self._waiting_share = MetricMeans(), WaitingShare()
        self._lags: list[int] = []

        self._initial_state = compile_initial_state(agent, model)
        shapes = jax.eval_shape(self._initial_state, make_key(0), places.by_place(model.param_shapes))
        self.state_shapes: LearnerState = self._devices.replicated_shapes(shapes)
        jax.eval_shape(self._learn, *self._arguments(self.state_shapes, self._blank(self.state_shapes), first_clock))

    def initialize(self, seed: int, given: dict[places.Place, Tree] | None = None) -> None:
        """Takes on the state of a new run, with new parameters wherever none are given."""
        state = self._initial_state(make_key(seed, Stream.LEARNER), given or {})
        self._state: LearnerState = self._devices.replicate(state)
        self._settled = self._state

    def warm_up(self) -> None:
        """Compiles, by learning from a batch with no valid step, which changes nothing."""
        if not self._jit:
            return
        arguments = self._arguments(self._state, self._blank(self._state), self._first_clock)
        self._state, _, _ = self._hosts.together(lambda: jax.block_until_ready(self._learn(*arguments)))
        self._settled = self._state

    def observe(self, unroll: Unroll) -> None:
        """Notes an unroll as it arrives."""
        self._lags.append(self.updates - unroll.snapshot.updates)
        if not self._observes_unrolls:
            return
        steps = trajectories.pad(Trajectory(unroll.trajectory.steps, {}, None), self._most_envs)
        state = self._state
        self._wait_for_statistics()  # for the same reason as in `learn`
        arguments = state.rewards, state.params["normalizer"], self._devices.shard(steps)
        rewards, moments = self._hosts.together(lambda: self._observe(*arguments))
        self._state = state._replace(rewards=rewards, params=state.params | {"normalizer": moments})

    def learn(self, batch: WholeBatch, clock: Clock) -> jax.Array | None:
        """Starts the batch's updates and returns its priorities, `[devices, share]`, without waiting for them."""
        self._time_batching()
        arguments = self._arguments(self._state, batch, clock)
        tested = self._state._replace(params=batch.acting_params or self._state.params, optimizer=None)
        self._state, metrics, priorities = self._hosts.together(lambda: self._learn(*arguments))
        self.updates += self._epochs * self._minibatches
        self._wait_for_previous()  # An unbounded queue of collectives deadlocks on CPU devices.
        self._in_flight = metrics, tested
        return priorities

    def settle(self) -> None:
        """Waits until all that was started is done. Raises if too many updates in a row were not finite."""
        self._time_batching()
        self._wait_for_previous()
        if self._observes_unrolls:
            self._wait_for_statistics()
        self._settled = self._state

    def abandon_round(self) -> None:
        """Goes back to the state at the last `settle`, because another host is lost and nothing since can finish."""
        self._state, self._in_flight = self._settled, None

    def snapshot(self, clock: Clock) -> Snapshot:
        """What actors need. Later updates do not change it."""
        return Snapshot(self._state.params, self._state.rewards, self.updates, clock)

    def params(self) -> Tree:
        """The current parameters, on one device. If the run has diverged, the last healthy ones."""
        return first_replica(self._health.worth_keeping(self._state).params)

    def reward_scale(self) -> float:
        """The present factor on the rewards."""
        return statistics.plain_reward_scale(self._agent.normalize_rewards, first_replica(self._state.rewards))

    def get_state(self) -> State:
        arrays = jax.tree.map(np.array, first_replica(self._health.worth_keeping(self._state)))
        numbers = {"updates": self.updates, "skipped_updates": self._health.skipped, "diverged": self._health.in_doubt}
        return State(numbers, arrays._asdict())

    def set_state(self, stored: StoredState) -> None:
        self._state = self._devices.replicate(LearnerState(**stored.read_arrays(self.state_shapes._asdict())))
        self._settled = self._state
        self.updates, self._health = int(stored.numbers["updates"]), Health(int(stored.numbers["skipped_updates"]))

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        means, self._means = self._means.means(), MetricMeans()
        lags, self._lags = self._lags, []
        return (
            {"updates": self.updates, "skipped_updates": self._health.skipped}
            | means
            | {"policy_lag": sum(lags) / max(len(lags), 1)}
            | {"learner_wait": self._waiting_share.take(self.stopwatch.seconds())}
        )

    def _blank(self, state: LearnerState) -> WholeBatch:
        acting_params = state.params if self._agent.stale_gradients else None
        return WholeBatch(self._blank_batch, np.ones(self._blank_batch.num_unrolls), acting_params)

    def _arguments(self, state: LearnerState, batch: WholeBatch, clock: Clock) -> tuple[Tree, ...]:
        """Those of `_learn_apart`, with the batch in shares."""
        shares = self._devices.shard(batch.trajectory, multiple=self._minibatches)
        devices, _, unrolls = shares.steps.first.shape
        weights = np.zeros(devices * unrolls, np.float32)
        weights[: batch.trajectory.num_unrolls] = batch.importance_weights
        sharded = WholeBatch(shares, weights.reshape(devices, unrolls), batch.acting_params)
        return state._replace(optimizer=None), state.optimizer, sharded, clock

    def _time_batching(self) -> None:
        """Between two calls of the learner, its thread makes batches."""
        busy = self._in_flight is not None and not self._in_flight[0].values.is_ready()
        self.stopwatch.lap("overlapped batching" if busy else "batching")

    def _wait_for_previous(self) -> None:
        if self._in_flight is not None:
            (metrics, tested), self._in_flight = self._in_flight, None
            updates = self._hosts.together(lambda: by_update(metrics))
            for update in updates:
                if update[FINITE]:
                    self._means.add(update)
            self._health.add(updates, tested)
        self.stopwatch.lap("learn")

    def _wait_for_statistics(self) -> None:
        state = self._state
        self._hosts.together(lambda: jax.block_until_ready((state.rewards, state.params["normalizer"])))


def _learn_apart(
    agent: Agent,
    model: BuiltModel,
    fresh: bool,
    minibatches: int,
    chunk_pixels: int | None,
    state: LearnerState,
    optimizer: Tree,
    batch: WholeBatch,
    clock: Clock,
) -> tuple[LearnerState, Metrics, jax.Array | None]:
    """`learn`, with the optimiser's state as an argument of its own so that it can be donated."""
    state = state._replace(optimizer=optimizer)
    return learn(agent, model, state, batch, clock, fresh=fresh, minibatches=minibatches, chunk_pixels=chunk_pixels)


def _observe(
    agent: Agent, model: BuiltModel, rewards: Tree, observations: Tree, share: Trajectory
) -> tuple[Tree, Tree]:
    return statistics.observe_rewards(agent, rewards, share), statistics.observe_observations(
        model, observations, share
    )

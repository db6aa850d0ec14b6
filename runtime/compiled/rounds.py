"""What the host tells compiled code about a run at each call, and the clock that follows from it.

Acting inside the compiled loop: the unroll of a device's envs, with their scores and their faults.

Learning inside the compiled loop, with the accounts that the host keeps for other learners.

The whole of training as one pure function of a device's share of a run: `unroll` and `learn`, round after round.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent, Context
from oribi.envs.actions import ActionDecoder
from oribi.envs.jax.checks import quick_key
from oribi.envs.jax.stepping import EnvsState, Stepper
from oribi.networks.built_model import BuiltModel
from oribi.runtime import gradient as statistics
from oribi.runtime import trajectories
from oribi.runtime.act import ActorState, Behaviour, Extras, UnrollState, choose_actions, unroll
from oribi.runtime.compiled.batches import JittableSource, StepContext, invalid_where
from oribi.runtime.devices import share_size
from oribi.runtime.episodes import INFO_SUMS, sum_info
from oribi.runtime.gradient import AXIS, Chunking, LearnerState
from oribi.runtime.hyperparameters import FloatSettings, traced_agent
from oribi.runtime.learn import WholeBatch, learn
from oribi.runtime.learner import MOST_SKIPPED_IN_A_ROW
from oribi.runtime.metrics import COUNT, FINITE, Hyperparameters, Metrics, Progress
from oribi.settings import Schedule
from oribi.types import Array, TimeStep, Trajectory, Tree

_PLENTY = 2**31 - 1  # of steps left
_LOW = 2**20  # JAX has no 64-bit integers, so a count of steps comes in two parts.
_FEWEST_POINTS = 16  # Longer schedules compile anew, at each doubling.


class Orders(NamedTuple):
    """Scalars, apart from the schedules."""

    high_steps: Array
    low_steps: Array
    total_steps: Array
    steps_left: Array  # 0 for a run that is over
    min_size: Array  # as in `StepContext`
    schedules: Array  # [settings, points, 2]: steps and values, ending in repeats of the last point

    def hparams(self, taken: Array, names: tuple[str, ...]) -> Hyperparameters:
        """After so many further steps. It has the same bits wherever the call began."""
        carried, low = jnp.divmod(self.low_steps + taken, _LOW)
        steps = (self.high_steps + carried).astype(jnp.float32) * _LOW + low.astype(jnp.float32)
        values = jax.vmap(lambda points: _interpolate(points, steps))(self.schedules)
        return Hyperparameters(steps, steps / self.total_steps, FloatSettings(names, values))


def make_orders(progress: Progress, schedules: list[Schedule], points: int, min_size: float, stopped: bool) -> Orders:
    """`points` is from `room_for`."""
    padded = [[*schedule, *[schedule[-1]] * (points - len(schedule))] for schedule in schedules]
    steps_left = 0 if stopped else min(progress.total_steps - progress.steps, _PLENTY)
    return Orders(
        high_steps=np.int32(progress.steps // _LOW),
        low_steps=np.int32(progress.steps % _LOW),
        total_steps=np.float32(progress.total_steps),
        steps_left=np.int32(steps_left),
        min_size=np.float32(min_size),
        schedules=np.array(padded, np.float32).reshape(len(schedules), points, 2),
    )


def room_for(schedules: list[Schedule]) -> int:
    """The points to which they are all padded."""
    return 2 ** math.ceil(math.log2(max([_FEWEST_POINTS, *map(len, schedules)])))


def _interpolate(points: Array, step: Array) -> Array:
    passed = (points[:, 0] <= step).sum()
    (start, before), (end, after) = points[jnp.maximum(passed - 1, 0)], points[jnp.minimum(passed, len(points) - 1)]
    return before + (after - before) * (step - start) / jnp.maximum(end - start, 1)


class Playing(NamedTuple):
    """Arrays `[N, ...]`."""

    unroll: UnrollState
    env_position: Array
    game: Array  # [N, 2]: the score and the length so far
    fault: Array  # [N, 2]: the number of the first thing that went wrong, from 1, and the env's step then


def act_by_env(
    agent: Agent, model: BuiltModel, behaviour: Behaviour, state: ActorState, step: TimeStep
) -> tuple[Array, Extras, ActorState]:
    """`act` with a key for each env, so that no action depends on which envs share a device."""
    prediction, memory = model.step(behaviour.params, step, state.memory)
    agent, hparams = traced_agent(agent, behaviour.hparams), behaviour.hparams

    def act_alone(row: Array, key_data: Array) -> Tree:
        key, next_key = jax.random.split(quick_key(key_data))
        context = Context(hparams.steps, hparams.progress, key, behaviour.env_position[row])
        chosen = choose_actions(agent, prediction[row], context, (1, step.previous_action.shape[1]))
        return *jax.tree.map(lambda x: x[0], chosen), jax.random.key_data(next_key)

    action, extras, keys = jax.vmap(act_alone)(jnp.arange(len(state.key))[:, None], state.key)
    return action, extras, ActorState(memory, keys)


class Acting:
    """Pure functions of `Playing`."""

    def __init__(self, agent: Agent, model: BuiltModel, stepper: Stepper, unroll_length: int) -> None:
        self._model, self._stepper, self._decoder = model, stepper, ActionDecoder(model.spec)
        self._unroll_length = unroll_length
        act = functools.partial(act_by_env, agent, model)
        self._unroll = functools.partial(unroll, act, self._step_envs, self._decoder, unroll_length)

    def start(self, env_keys: Array, actor_keys: Array, env_position: Array) -> Playing:
        """New envs."""
        envs, step = self._stepper.start(env_keys)
        actor, rows = ActorState(self._model.initial_memory(len(env_keys)), actor_keys), (len(env_keys), 2)
        return Playing(UnrollState(envs, step, actor), env_position, jnp.zeros(rows), jnp.zeros(rows, jnp.int32))

    def collect(self, playing: Playing, params: Tree, hparams: Hyperparameters) -> tuple[Playing, Trajectory, Array]:
        """The next unroll, and its values of `info_keys` as `[T, N, keys]`. Any fault in it is noted."""
        envs = playing.unroll.envs
        start = playing.unroll._replace(envs=(envs, jnp.zeros((self._unroll_length, *envs.info_sums.shape)), 0))
        trajectory, after = self._unroll(Behaviour(params, hparams, playing.env_position), start)
        envs, info, _ = after.envs
        wrong = jnp.stack(list(self._faults(trajectory.steps).values()), axis=-1).swapaxes(0, 1)  # [N, T + 1, causes]
        time, cause = jnp.divmod(wrong.reshape(len(wrong), -1).argmax(1), wrong.shape[2])
        is_first = wrong.any((1, 2)) & (playing.fault[:, 0] == 0)
        fault = jnp.stack([cause + 1, playing.unroll.envs.steps + time], axis=1)
        fault = jnp.where(is_first[:, None], fault, playing.fault)
        return playing._replace(unroll=after._replace(envs=envs), fault=fault), trajectory, info

    def score(self, playing: Playing, trajectory: Trajectory) -> tuple[Playing, Array]:
        """Also returns `[T, N, 2]`: the score and length of each game where it ends, and zeros elsewhere."""

        def advance(game: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            reward, valid, ends = step
            game += jnp.where(valid[:, None], jnp.stack([reward, jnp.ones_like(reward)], axis=1), 0.0)
            return jnp.where((ends & valid)[:, None], 0.0, game), jnp.where((ends & valid)[:, None], game, 0.0)

        steps = trajectory.steps
        game, ended = jax.lax.scan(advance, playing.game, (steps.reward[1:], trajectory.valid, steps.game_over[1:]))
        return playing._replace(game=game), ended

    def describe_fault(self, number: int) -> str:
        """What a number in `Playing.fault` stands for."""
        return list(self._faults(self._model.spec.dummy_step(1, 1)))[number - 1]

    def _step_envs(
        self, state: tuple[EnvsState, Array, Array], previous: TimeStep, actions: Tree
    ) -> tuple[tuple[EnvsState, Array, Array], TimeStep]:
        """Steps the envs, and moves their `info` to its time in the unroll."""
        envs, info, time = state
        envs, step = self._stepper.step(envs, previous, actions)
        cleared = envs._replace(info_sums=jnp.zeros_like(envs.info_sums))
        return (cleared, info.at[time].set(envs.info_sums), time + 1), step

    def _faults(self, steps: TimeStep) -> dict[str, Array]:
        """A bad action comes first, since it may be the cause of the others."""
        return self._decoder.faults(steps.previous_action) | self._stepper.faults(steps)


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

    def blank_account(self, state: LearnerState, batch: WholeBatch, hparams: Hyperparameters) -> Account:
        """Zeros, for batches like this one."""
        _, metrics, _ = jax.eval_shape(lambda batch: self._learn(state, self._padded(batch), hparams), batch)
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
        self, learning: Learning, account: Account, batch: WholeBatch, hparams: Hyperparameters, active: Array
    ) -> tuple[Learning, Account, Array | None]:
        """A batch's updates, and its priorities. Unless the run is `active`, the batch has no valid step."""
        state, metrics, priorities = self._learn(learning.state, self._padded(batch), hparams)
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


class Version(NamedTuple):
    """The learner as it was at the start of a round."""

    params: Tree
    hparams: Hyperparameters
    updates: Array


class RunState(NamedTuple):
    """The first two parts are the same on every device. The others are divided along their first axis."""

    learning: Learning
    older: tuple[Version, ...]  # one for each unroll of lag, the oldest first
    playing: Playing
    batching: Tree


class Log(NamedTuple):
    """What the host hears of one call. The first two parts are the same on every device."""

    accounts: Account  # [most rounds, ...]
    steps: Array  # [most rounds]: taken in this call, by the end of each round
    games: Array  # [N, most rounds, T, 2], as from `Acting.score`
    info_sums: Array  # [N, info_keys, INFO_SUMS], as from `sum_info`
    fault: Array  # [N, 2], as in `Playing`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounds:
    """`envs_in_the_run` has the number of the env in each row, over the devices of all hosts."""

    acting: Acting
    source: JittableSource
    updating: Updating
    setting_names: tuple[str, ...]
    stale_gradients: bool
    dummy_batch: Trajectory  # a device's share
    envs_in_the_run: np.ndarray
    most_rounds: int

    def train(self, state: RunState, orders: Orders, rounds: Array) -> tuple[RunState, Log]:
        """So many rounds, of which any after the run's end, a fault or divergence change no weights."""
        learner, playing = state.learning.state, state.playing
        dummy = WholeBatch(self.dummy_batch, jnp.ones(self.dummy_batch.num_unrolls), self._stale(learner.params))
        account = self.updating.blank_account(learner, dummy, orders.hparams(jnp.int32(0), self.setting_names))
        entry = account, jnp.int32(0), jnp.zeros((self.source.unroll_length, len(playing.game), 2))

        def logged_round(index: Array, carry: Tree) -> Tree:
            state, taken, info_sums, entries = carry
            state, entry, info = self._round(state, account, orders, taken)
            entries = jax.tree.map(lambda column, x: column.at[index].set(x), entries, entry)
            return state, entry[1], info_sums + info, entries

        entries = jax.tree.map(lambda x: jnp.zeros((self.most_rounds, *x.shape), x.dtype), entry)
        start = state, jnp.int32(0), jnp.zeros((*playing.unroll.envs.info_sums.shape, INFO_SUMS)), entries
        state, _, info_sums, (accounts, steps, games) = jax.lax.fori_loop(0, rounds, logged_round, start)
        return state, Log(accounts, steps, jnp.moveaxis(games, 2, 0), info_sums, state.playing.fault)

    def _round(self, state: RunState, account: Account, orders: Orders, taken: Array) -> tuple[RunState, Tree, Array]:
        """One round. It also returns the round's entry in the log, and its sums of info. `account` is a blank one."""
        learning, hparams = state.learning, orders.hparams(taken, self.setting_names)
        acts_with, *older = *state.older, Version(learning.state.params, hparams, learning.updates)
        playing, unroll, info = self.acting.collect(state.playing, acts_with.params, acts_with.hparams)

        steps_left = jnp.where(learning.skipped_in_a_row < MOST_SKIPPED_IN_A_ROW, orders.steps_left - taken, 0)
        unroll, steps, steps_left = self._keep_steps(unroll, playing.fault[:, 0] > 0, steps_left)
        playing, ended = self.acting.score(playing, unroll)
        account = account._replace(lag=learning.updates - acts_with.updates)
        learning, active = self.updating.observe(learning, unroll), steps_left > 0

        def learn(carry: Tree, batch: WholeBatch) -> tuple[Tree, Array | None]:
            batch = batch._replace(acting_params=self._stale(acts_with.params))
            *carry, priorities = self.updating.learn(*carry, batch, hparams, active)  # type: ignore[call-arg]
            return tuple(carry), priorities

        step_context = StepContext(
            hparams, learning.state.rewards, active, active & (steps == steps_left), orders.min_size
        )
        batching, (learning, account) = self.source.feed(
            state.batching, unroll, step_context, learn, (learning, account)
        )
        account = account._replace(skipped_in_a_row=learning.skipped_in_a_row)
        info_sums = sum_info(info, info, unroll.valid, unroll.steps.game_over[1:])
        return RunState(learning, tuple(older), playing, batching), (account, taken + steps, ended), info_sums

    def _keep_steps(self, unroll: Trajectory, faulty: Array, steps_left: Array) -> tuple[Trajectory, Array, Array]:
        """The run ends on its last step exactly, and at once after a fault. Returns the steps taken and allowed too."""
        everyones = jax.lax.all_gather(jnp.vstack([unroll.valid, faulty]), AXIS, axis=1, tiled=True)
        valid, steps_left = everyones[:-1], jnp.where(everyones[-1].any(), 0, steps_left)

        def beyond_the_end() -> Array:
            in_order = valid[:, self.envs_in_the_run.argsort()]
            too_late = in_order.cumsum().reshape(valid.shape)[:, self.envs_in_the_run] > steps_left
            return jax.lax.dynamic_slice_in_dim(too_late, jax.lax.axis_index(AXIS) * len(faulty), len(faulty), axis=1)

        cut = jax.lax.cond(valid.sum() > steps_left, beyond_the_end, lambda: jnp.zeros_like(unroll.valid))
        return invalid_where(jnp.pad(cut, ((1, 0), (0, 0))), unroll), jnp.minimum(valid.sum(), steps_left), steps_left

    def _stale(self, acting_params: Tree) -> Tree | None:
        return acting_params if self.stale_gradients else None


def dummy_share(dummy: Trajectory, source: JittableSource, batch_size: int) -> Trajectory:
    """`Rounds.dummy_batch`, from a blank transition and a device's share of the agent's batch."""
    return trajectories.broadcast(dummy, source.batch_length, batch_size * source.batches_at_once)

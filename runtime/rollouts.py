"""Rollouts: the ways in which one actor collects unrolls from its envs. All give the same trajectories.

On a CPU, `SteppedRollout` alternates between the network and the envs, and `ScannedRollout` runs both in one compiled
call. On an accelerator, every copy to or from the host counts. `DeviceRollout` keeps those copies small, and
`AsyncRollout` also lets each env step at its own pace.
"""

import abc
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.actions import ActionDecoder
from oribi.envs.batched import AsyncEnvs, BatchedEnv, EnvEvents, EnvSource, OpenEnvs, TracedEnvs
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.act import Act, ActorState, Behaviour, Extras, Snapshot, Unroll, UnrollState, unroll
from oribi.runtime.devices import replica
from oribi.runtime.metrics import Stopwatch
from oribi.runtime.settings import RuntimeSettings
from oribi.runtime.trajectories import Blocks, cut_blocks
from oribi.types import Array, TimeStep, Trajectory, Tree, map_tree

if TYPE_CHECKING:
    from oribi.runtime.games.table import Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorConfig:
    """All that it takes to make one actor. It holds no device and no open env, so it can be sent to another process."""

    source: EnvSource
    model: BuiltModel
    settings: RuntimeSettings
    unroll_length: int
    rank: int
    number: int  # among this host's actors
    envs: np.ndarray  # numbered within this host
    first_env: int  # the number of this host's first env in the run
    env_position: np.ndarray  # as in `Context`
    workers: int
    on_host: bool  # as `Placement.acts_on_host`
    block_size: int | None  # If observations are to stay on the device as `Blocks`, the unrolls in each block.
    steps_asynchronously: bool  # as in `Layout`
    from_any_thread: bool = True  # as in `EnvOptions`
    table: "Table | None" = None  # for a seated game


class Rollout(abc.ABC):
    """Collects unrolls from a batch of envs, whose actions it chooses on one device."""

    def __init__(self, envs: OpenEnvs, config: ActorConfig, device: Any) -> None:
        self.envs, self.config, self._device = envs, config, device
        self.stopwatch = Stopwatch()
        self._decoder = ActionDecoder(envs.spec)
        self._env_position = self._put(config.env_position)
        self._interrupted = threading.Event()
        self._events = EnvEvents()  # of the unroll so far

    def collect(self, snapshot: Snapshot) -> Unroll:
        """Collects the next unroll with the snapshot's parameters, which may be on any device or on the host."""
        return self.prepare(snapshot)()

    def prepare(self, snapshot: Snapshot) -> Callable[[], Unroll]:
        """Sends the snapshot to the device now, and returns the rest of `collect`. Another thread may call this.

        An actor that sent it between two unrolls would lose the GIL to the learner there, and its envs would idle.
        """
        return functools.partial(self._make_unroll, snapshot, self._behaviour(snapshot))

    def warm_up(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Compiles what this actor shares with others, before the first `collect`."""

    def interrupt(self) -> None:
        """Makes `collect` give up as soon as it can. Another thread calls this."""
        self._interrupted.set()
        self.envs.interrupt()

    def seconds(self) -> Counter[str]:
        """The seconds spent so far on each activity. Any thread may ask."""
        return self.stopwatch.seconds()

    @abc.abstractmethod
    def _collect(self, behaviour: Behaviour) -> tuple[np.ndarray | slice, Trajectory]:
        """Acts until unrolls are complete. Returns the indices of the envs that they come from, and the unrolls."""

    def _make_unroll(self, snapshot: Snapshot, behaviour: Behaviour) -> Unroll:
        table: Any = self.envs if self.config.table else None
        if table:
            table.behaviour = behaviour
        rows, trajectory = self._collect(behaviour)
        self._events.merge(self.envs.take_events())
        results = table.take_results() if table else None
        return Unroll(self.config.envs[rows], trajectory, snapshot, self._events.take(), results=results)

    def _behaviour(self, snapshot: Snapshot) -> Behaviour:
        params, hparams, opponents = replica(snapshot.params, self._device), snapshot.hparams, snapshot.opponents
        if opponents is not None or not self.config.on_host:  # A CPU reads a few numbers faster where they are.
            hparams, opponents = self._put((hparams, opponents))
        return Behaviour(params, hparams, self._env_position, opponents)

    def _put(self, tree: Tree) -> Tree:
        return jax.device_put(tree, self._device)


class SteppedRollout(Rollout):
    """Alternates between the network and the envs, a step at a time. It works with any env."""

    envs: BatchedEnv

    def __init__(self, envs: BatchedEnv, config: ActorConfig, device: Any, act: Act, state: ActorState) -> None:
        super().__init__(envs, config, device)
        self._act, self._state = act, self._put(state)
        self._step, self._keeps_info = envs.reset(), bool(config.settings.info_keys)
        self._input = self._to_input(self._step)

    def warm_up(self, snapshot: Snapshot) -> None:
        self._act(self._behaviour(snapshot), self._state, self._input)

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        steps, inputs, extras, first_memory = [self._step], [self._input], [], self._state.memory
        for time in range(self.config.unroll_length):
            if self._interrupted.is_set():
                raise InterruptedError
            action, recorded, self._state = self._act(behaviour, self._state, self._input)
            action = self._fetch(action)
            self.stopwatch.lap("inference")
            self._step = self.envs.step(self._decoder(action))._replace(previous_action=action)
            if self._keeps_info:
                self._events.merge(self.envs.take_events(), range(time * len(action), (time + 1) * len(action)))
            self._input = self._to_input(self._step)
            self.stopwatch.lap("env")
            steps.append(self._step)
            inputs.append(self._input)
            extras.append(recorded)
        return slice(None), Trajectory(*self._stack(steps, inputs, extras), jax.device_get(first_memory))

    def _to_input(self, step: TimeStep) -> TimeStep:
        """The step as the network's input. A CPU reads it where it is."""
        return step

    def _fetch(self, action: jax.Array) -> np.ndarray:
        return np.asarray(action)

    def _stack(self, steps: list[TimeStep], inputs: list[TimeStep], extras: list[Extras]) -> tuple[TimeStep, Extras]:
        return stack(steps), stack(extras)


class ScannedRollout(Rollout):
    """Runs a whole unroll in one compiled call, for envs whose step is cheaper than a call into JAX."""

    def __init__(
        self, envs: BatchedEnv, config: ActorConfig, device: Any, act: Act, state: ActorState, traced: TracedEnvs
    ) -> None:
        super().__init__(envs, config, device)
        self._unroll = jax.jit(functools.partial(unroll, act, traced.step, self._decoder, config.unroll_length))
        self._state = self._put(UnrollState(traced.state, envs.reset(), state))

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        trajectory, self._state = self._unroll(behaviour, self._state)
        trajectory = jax.tree.map(np.asarray, trajectory)
        self._decoder.check(trajectory.steps.previous_action)
        if not (np.isfinite(trajectory.steps.observation).all() and np.isfinite(trajectory.steps.reward).all()):
            raise OribiError("An observation or reward from envpool is not finite. Check env_kwargs.")
        self.stopwatch.lap("scan")
        return slice(None), trajectory


def stack(parts: list[Tree]) -> Tree:
    """Stacks trees of the host's arrays along a new leading axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)


class DeviceRollout(SteppedRollout):
    """Steps envs for a network on an accelerator, with as few copies as possible.

    Of a stack of frames, only the newest goes to the device, except where an episode begins. Extras come back once for
    each unroll. With a `block_size`, observations stay on the device.
    """

    _stacks: jax.Array | None = None  # each env's present stack, on the device

    def warm_up(self, snapshot: Snapshot) -> None:
        _, extras, _ = self._act(self._behaviour(snapshot), self._state, self._input)
        length = self.config.unroll_length
        self._stack([self._step] * (length + 1), [self._input] * (length + 1), [extras] * length)

    def _to_input(self, step: TimeStep) -> TimeStep:
        if self.envs.shifting_frames == 1:
            return self._put(step)
        depth = step.observation.shape[1] // self.envs.shifting_frames
        newest = self._put(step._replace(observation=np.ascontiguousarray(step.observation[:, -depth:])))
        stacks = self._put(step.observation) if self._stacks is None else self._stacks
        stacks = _push_frame(stacks, newest.observation)
        for row in np.flatnonzero(step.first):
            stacks = _replace_row(stacks, *self._put((np.int32(row), step.observation[row])))
        self._stacks = stacks
        return newest._replace(observation=stacks)

    def _fetch(self, action: jax.Array) -> np.ndarray:
        return jax.device_get(action)

    def _stack(self, steps: list[TimeStep], inputs: list[TimeStep], extras: list[Extras]) -> tuple[TimeStep, Extras]:
        if not self.config.block_size:
            return stack(steps), jax.device_get(_stack_extras(extras))
        blocks = _stack_blocks([step.observation for step in inputs], self.config.block_size)
        observation = map_tree(lambda _, arrays: Blocks(arrays), steps[0].observation, blocks)
        rest = stack([step._replace(observation=None) for step in steps])
        return rest._replace(observation=observation), jax.device_get(_stack_extras(extras))


@jax.jit
def _push_frame(stacks: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([stacks[:, newest.shape[1] :], newest], axis=1)


@functools.partial(jax.jit, donate_argnums=0)
def _replace_row(stacks: jax.Array, row: jax.Array, stack: jax.Array) -> jax.Array:
    return stacks.at[row].set(stack)


@jax.jit
def _stack_extras(extras: list[Extras]) -> Extras:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *extras)


@functools.partial(jax.jit, static_argnums=1)
def _stack_blocks(observations: list[Tree], size: int) -> Tree:
    return jax.tree.map(lambda *arrays: cut_blocks(jnp.stack(arrays), size), *observations)


class _RolloutBuffer(NamedTuple):
    """The part of each env's unfinished unroll that lies on the device."""

    observations: Array  # [T + 1, N, ...]
    extras: Extras  # [T, N, ...]
    first_memory: Tree  # [N, ...]
    actor: ActorState


class AsyncRollout(Rollout):
    """Steps envs asynchronously, for a network on an accelerator.

    It acts for a quarter of the envs at a time, whichever are ready, and returns the first half to finish an unroll. An
    env that has finished waits for that half to fill, which always leaves enough of the others stepping.
    """

    envs: AsyncEnvs

    def __init__(self, envs: AsyncEnvs, config: ActorConfig, device: Any, act: Act, state: ActorState) -> None:
        super().__init__(envs, config, device)
        self._act, self._first_state = act, state
        self._at_once, self._per_unroll = envs.num_envs // 4, envs.num_envs // 2
        self._steps = envs.spec.dummy_step(config.unroll_length + 1, envs.num_envs)._replace(observation=None)
        self._newest = envs.spec.dummy_step(envs.num_envs)  # Its `previous_action` is the one under way.
        self._times = np.full(envs.num_envs, -1, np.int32)  # of each env's newest step, in its unroll
        self._to_act: list[int] = []
        self._finished: list[int] = []

    def warm_up(self, snapshot: Snapshot) -> None:
        behaviour, length = self._behaviour(snapshot), self.config.unroll_length
        _, extras, _ = jax.eval_shape(self._act, behaviour, self._first_state, self._newest)
        observations = np.zeros((length + 1, *self._newest.observation.shape), self._newest.observation.dtype)
        dummy_extras = {name: np.zeros((length, *x.shape), x.dtype) for name, x in extras.items()}
        first_memory = jax.tree.map(np.copy, self._first_state.memory)
        self._buffer = self._put(_RolloutBuffer(observations, dummy_extras, first_memory, self._first_state))
        self._choose(behaviour, np.arange(self._at_once))  # Each env's first step will overwrite what this leaves.
        self._take(np.arange(self._per_unroll))

    def _collect(self, behaviour: Behaviour) -> tuple[np.ndarray, Trajectory]:
        while len(self._finished) < self._per_unroll:
            if self._interrupted.is_set():
                raise InterruptedError
            if len(self._to_act) < self._at_once:
                self._receive()
                self.stopwatch.lap("env")
            else:
                rows, self._to_act = np.array(self._to_act[: self._at_once]), self._to_act[self._at_once :]
                self._newest.previous_action[rows] = action = self._choose(behaviour, rows)
                self.envs.send(rows, self._decoder(action))
                self.stopwatch.lap("inference")
        rows, self._finished = np.array(self._finished[: self._per_unroll]), self._finished[self._per_unroll :]
        trajectory = self._take(rows)
        for steps in jax.tree.leaves(self._steps):
            steps[0, rows] = steps[-1, rows]
        self._times[rows] = 0
        self._to_act += rows.tolist()
        return rows, trajectory

    def _receive(self) -> None:
        rows, step = self.envs.receive()
        self._times[rows] += 1
        for name, values in step._replace(previous_action=self._newest.previous_action[rows])._asdict().items():
            if values is not None:
                getattr(self._newest, name)[rows] = values
            if (steps := getattr(self._steps, name)) is not None:
                steps[self._times[rows], rows] = values
        is_finished = self._times[rows] == self.config.unroll_length
        self._finished += rows[is_finished].tolist()
        self._to_act += rows[~is_finished].tolist()

    def _choose(self, behaviour: Behaviour, rows: np.ndarray) -> np.ndarray:
        step = jax.tree.map(lambda x: x[rows], self._newest)
        arguments = self._put((rows.astype(np.int32), self._times[rows], step))
        action, self._buffer = _act_into_buffer(self._act, self._buffer, behaviour, *arguments)
        return jax.device_get(action)

    def _take(self, rows: np.ndarray) -> Trajectory:
        last = self._put((rows.astype(np.int32), self._newest.observation[rows]))
        blocks, extras, memory = _take_from_buffer(self._buffer, *last, self.config.block_size or len(rows))
        observation = Blocks(blocks) if self.config.block_size else jax.device_get(blocks[0])[0]
        steps = jax.tree.map(lambda x: x[:, rows], self._steps)._replace(observation=observation)
        return Trajectory(steps, *jax.device_get((extras, memory)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _act_into_buffer(
    act: Act, buffer: _RolloutBuffer, behaviour: Behaviour, rows: jax.Array, times: jax.Array, step: TimeStep
) -> tuple[jax.Array, _RolloutBuffer]:
    """Acts for the envs in `rows`, and writes each one's step into the buffer at its own time."""
    memory = jax.tree.map(lambda x: x[rows], buffer.actor.memory)
    behaviour = behaviour._replace(env_position=behaviour.env_position[rows])
    action, extras, actor = act(behaviour, ActorState(memory, buffer.actor.key), step)
    beginning = jnp.where(times == 0, rows, len(buffer.observations[0]))  # A row out of range is dropped.
    return action, _RolloutBuffer(
        buffer.observations.at[times, rows].set(step.observation),
        jax.tree.map(lambda stored, new: stored.at[times, rows].set(new), buffer.extras, extras),
        jax.tree.map(lambda stored, new: stored.at[beginning].set(new, mode="drop"), buffer.first_memory, memory),
        actor._replace(memory=jax.tree.map(lambda old, new: old.at[rows].set(new), buffer.actor.memory, actor.memory)),
    )


@functools.partial(jax.jit, static_argnums=3)
def _take_from_buffer(
    buffer: _RolloutBuffer, rows: jax.Array, last_observation: jax.Array, block_size: int
) -> tuple[Tree, ...]:
    """The observations in blocks, the extras and the first recurrent state of the finished unrolls in `rows`."""
    observations = buffer.observations[:, rows].at[-1].set(last_observation)
    extras = {name: x[:, rows] for name, x in buffer.extras.items()}
    return cut_blocks(observations, block_size), extras, jax.tree.map(lambda x: x[rows], buffer.first_memory)

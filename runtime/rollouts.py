"""Ways for one actor to collect unrolls from envs that step together. They give the same trajectories.

Acting on an accelerator, where every copy to or from the host counts.

Acting on an accelerator for envs that each go at their own pace.
"""

import abc
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.actions import ActionDecoder
from oribi.envs.batched import AsyncEnvs, BatchedEnv, EnvEvents, OpenEnvs, TracedEnvs
from oribi.errors import OribiError
from oribi.runtime.act import Act, ActorState, Behaviour, Extras, Snapshot, Unroll, UnrollState, unroll
from oribi.runtime.devices import replica
from oribi.runtime.metrics import Stopwatch
from oribi.runtime.trajectories import Blocks, cut_blocks
from oribi.types import Array, TimeStep, Trajectory, Tree, map_tree


class Assignment(NamedTuple):
    """What one actor is to do."""

    envs: np.ndarray  # numbered within this host
    env_position: np.ndarray  # as in `Context`
    unroll_length: int
    device: Any
    info_keys: tuple[str, ...] = ()


class Rollout(abc.ABC):
    """A batch of envs, and the device on which their actions are chosen."""

    def __init__(self, envs: OpenEnvs, assignment: Assignment) -> None:
        self.envs, self.assignment = envs, assignment
        self.stopwatch = Stopwatch()
        self._decoder = ActionDecoder(envs.spec)
        self._env_position = self._put(assignment.env_position)
        self._interrupted = threading.Event()
        self._events = EnvEvents()  # of the unroll so far

    def collect(self, snapshot: Snapshot) -> Unroll:
        """The next unrolls, acted with the snapshot's parameters, which may be on any device or on the host."""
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

    @abc.abstractmethod
    def _collect(self, behaviour: Behaviour) -> tuple[np.ndarray | slice, Trajectory]:
        """Which of the envs the unrolls come from, and the unrolls."""

    def _make_unroll(self, snapshot: Snapshot, behaviour: Behaviour) -> Unroll:
        rows, trajectory = self._collect(behaviour)
        self._events.merge(self.envs.take_events())
        return Unroll(self.assignment.envs[rows], trajectory, snapshot, self._events.take())

    def _behaviour(self, snapshot: Snapshot) -> Behaviour:
        params = replica(snapshot.params, self.assignment.device)
        return Behaviour(params, self._put(snapshot.hparams), self._env_position)

    def _put(self, tree: Tree) -> Tree:
        return jax.device_put(tree, self.assignment.device)


class SteppedRollout(Rollout):
    """Alternates between the network and the envs. It serves every env."""

    envs: BatchedEnv

    def __init__(self, envs: BatchedEnv, assignment: Assignment, act: Act, state: ActorState) -> None:
        super().__init__(envs, assignment)
        self._act, self._state = act, self._put(state)
        self._step, self._keeps_info = envs.reset(), bool(assignment.info_keys)
        self._shown = self._show(self._step)

    def warm_up(self, snapshot: Snapshot) -> None:
        self._act(self._behaviour(snapshot), self._state, self._shown)

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        steps, shown, extras, first_memory = [self._step], [self._shown], [], self._state.memory
        for time in range(self.assignment.unroll_length):
            if self._interrupted.is_set():
                raise InterruptedError
            action, recorded, self._state = self._act(behaviour, self._state, self._shown)
            action = self._fetch(action)
            self.stopwatch.lap("inference")
            self._step = self.envs.step(self._decoder(action))._replace(previous_action=action)
            if self._keeps_info:
                self._events.merge(self.envs.take_events(), range(time * len(action), (time + 1) * len(action)))
            self._shown = self._show(self._step)
            self.stopwatch.lap("env")
            steps.append(self._step)
            shown.append(self._shown)
            extras.append(recorded)
        return slice(None), Trajectory(*self._stack(steps, shown, extras), jax.device_get(first_memory))

    def _show(self, step: TimeStep) -> TimeStep:
        """The step as the network gets it. A CPU reads it where it is."""
        return step

    def _fetch(self, action: jax.Array) -> np.ndarray:
        return np.asarray(action)

    def _stack(self, steps: list[TimeStep], shown: list[TimeStep], extras: list[Extras]) -> tuple[TimeStep, Extras]:
        return stack(steps), stack(extras)


class ScannedRollout(Rollout):
    """Runs a whole unroll in one compiled call, for envs whose step is cheaper than a call into JAX."""

    def __init__(
        self, envs: BatchedEnv, assignment: Assignment, act: Act, state: ActorState, traced: TracedEnvs
    ) -> None:
        super().__init__(envs, assignment)
        self._unroll = jax.jit(functools.partial(unroll, act, traced.step, self._decoder, assignment.unroll_length))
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
    """Trees of the host's arrays as one, with a leading axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)


class DeviceRollout(SteppedRollout):
    """Of a stack of frames, only the newest crosses, except where an episode begins. Extras come back once an unroll.

    With a `block_size`, observations stay on the device as `Blocks` of so many unrolls.
    """

    def __init__(
        self, envs: BatchedEnv, assignment: Assignment, act: Act, state: ActorState, block_size: int | None
    ) -> None:
        self._block_size = block_size
        self._stacks: jax.Array | None = None
        super().__init__(envs, assignment, act, state)

    def warm_up(self, snapshot: Snapshot) -> None:
        _, extras, _ = self._act(self._behaviour(snapshot), self._state, self._shown)
        length = self.assignment.unroll_length
        self._stack([self._step] * (length + 1), [self._shown] * (length + 1), [extras] * length)

    def _show(self, step: TimeStep) -> TimeStep:
        if self.envs.shifting_frames == 1:
            return self._put(step)
        depth = step.observation.shape[1] // self.envs.shifting_frames
        shown = self._put(step._replace(observation=np.ascontiguousarray(step.observation[:, -depth:])))
        stacks = _push(self._put(step.observation) if self._stacks is None else self._stacks, shown.observation)
        for row in np.flatnonzero(step.first):
            stacks = _replace_row(stacks, *self._put((np.int32(row), step.observation[row])))
        self._stacks = stacks
        return shown._replace(observation=stacks)

    def _fetch(self, action: jax.Array) -> np.ndarray:
        return jax.device_get(action)

    def _stack(self, steps: list[TimeStep], shown: list[TimeStep], extras: list[Extras]) -> tuple[TimeStep, Extras]:
        if not self._block_size:
            return stack(steps), jax.device_get(_stack_extras(extras))
        blocks = _stack_blocks([step.observation for step in shown], self._block_size)
        observation = map_tree(lambda _, arrays: Blocks(arrays), steps[0].observation, blocks)
        rest = stack([step._replace(observation=None) for step in steps])
        return rest._replace(observation=observation), jax.device_get(_stack_extras(extras))


@jax.jit
def _push(stacks: jax.Array, newest: jax.Array) -> jax.Array:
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


class _Shelf(NamedTuple):
    """What the device holds of each env's unroll so far."""

    observations: Array  # [T + 1, N, ...]
    extras: Extras  # [T, N, ...]
    first_memory: Tree  # [N, ...]
    actor: ActorState


class AsyncRollout(Rollout):
    """Acts for a quarter of the envs at a time, whichever are ready, and gives the first half to finish an unroll.

    An env that has finished waits for that half to fill, which always leaves enough of the others stepping.
    `block_size` is as in `DeviceRollout`.
    """

    envs: AsyncEnvs

    def __init__(
        self, envs: AsyncEnvs, assignment: Assignment, act: Act, state: ActorState, block_size: int | None
    ) -> None:
        super().__init__(envs, assignment)
        self._act, self._first_state, self._block_size = act, state, block_size
        self._at_once, self._per_unroll = envs.num_envs // 4, envs.num_envs // 2
        self._steps = envs.spec.dummy_step(assignment.unroll_length + 1, envs.num_envs)._replace(observation=None)
        self._newest = envs.spec.dummy_step(envs.num_envs)  # Its `previous_action` is the one under way.
        self._times = np.full(envs.num_envs, -1, np.int32)  # of each env's newest step, in its unroll
        self._to_act: list[int] = []
        self._finished: list[int] = []

    def warm_up(self, snapshot: Snapshot) -> None:
        behaviour, length = self._behaviour(snapshot), self.assignment.unroll_length
        _, extras, _ = jax.eval_shape(self._act, behaviour, self._first_state, self._newest)
        observations = np.zeros((length + 1, *self._newest.observation.shape), self._newest.observation.dtype)
        dummy_extras = {name: np.zeros((length, *x.shape), x.dtype) for name, x in extras.items()}
        first_memory = jax.tree.map(np.copy, self._first_state.memory)
        self._shelf = self._put(_Shelf(observations, dummy_extras, first_memory, self._first_state))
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
        is_finished = self._times[rows] == self.assignment.unroll_length
        self._finished += rows[is_finished].tolist()
        self._to_act += rows[~is_finished].tolist()

    def _choose(self, behaviour: Behaviour, rows: np.ndarray) -> np.ndarray:
        step = jax.tree.map(lambda x: x[rows], self._newest)
        places = self._put((rows.astype(np.int32), self._times[rows], step))
        action, self._shelf = _act_and_shelve(self._act, self._shelf, behaviour, *places)
        return jax.device_get(action)

    def _take(self, rows: np.ndarray) -> Trajectory:
        last = self._put((rows.astype(np.int32), self._newest.observation[rows]))
        blocks, extras, memory = _unshelve(self._shelf, *last, self._block_size or len(rows))
        observation = Blocks(blocks) if self._block_size else jax.device_get(blocks[0])[0]
        steps = jax.tree.map(lambda x: x[:, rows], self._steps)._replace(observation=observation)
        return Trajectory(steps, *jax.device_get((extras, memory)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _act_and_shelve(
    act: Act, shelf: _Shelf, behaviour: Behaviour, rows: jax.Array, times: jax.Array, step: TimeStep
) -> tuple[jax.Array, _Shelf]:
    memory = jax.tree.map(lambda x: x[rows], shelf.actor.memory)
    behaviour = behaviour._replace(env_position=behaviour.env_position[rows])
    action, extras, actor = act(behaviour, ActorState(memory, shelf.actor.key), step)
    beginning = jax.numpy.where(times == 0, rows, len(shelf.observations[0]))  # A row out of range is dropped.
    return action, _Shelf(
        shelf.observations.at[times, rows].set(step.observation),
        jax.tree.map(lambda shelved, new: shelved.at[times, rows].set(new), shelf.extras, extras),
        jax.tree.map(lambda shelved, new: shelved.at[beginning].set(new, mode="drop"), shelf.first_memory, memory),
        actor._replace(memory=jax.tree.map(lambda old, new: old.at[rows].set(new), shelf.actor.memory, actor.memory)),
    )


@functools.partial(jax.jit, static_argnums=3)
def _unshelve(shelf: _Shelf, rows: jax.Array, last_observation: jax.Array, block_size: int) -> tuple[Tree, ...]:
    observations = shelf.observations[:, rows].at[-1].set(last_observation)
    extras = {name: x[:, rows] for name, x in shelf.extras.items()}
    return cut_blocks(observations, block_size), extras, jax.tree.map(lambda x: x[rows], shelf.first_memory)

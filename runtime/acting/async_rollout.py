"""Acting on an accelerator for envs that each go at their own pace."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from oribi.envs.batched import AsyncEnvs
from oribi.runtime.acting.act import Act, ActorState, Behaviour, Extras
from oribi.runtime.acting.collector import Snapshot
from oribi.runtime.acting.rollouts import Assignment, Rollout
from oribi.runtime.blocks import Blocks, cut_blocks
from oribi.steps import Array, TimeStep, Trajectory
from oribi.trees import Tree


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
        self._steps = envs.spec.blank_step(assignment.unroll_length + 1, envs.num_envs)._replace(observation=None)
        self._newest = envs.spec.blank_step(envs.num_envs)  # Its `previous_action` is the one under way.
        self._times = np.full(envs.num_envs, -1, np.int32)  # of each env's newest step, in its unroll
        self._to_act: list[int] = []
        self._finished: list[int] = []

    def warm_up(self, snapshot: Snapshot) -> None:
        behaviour, length = self._behaviour(snapshot), self.assignment.unroll_length
        _, extras, _ = jax.eval_shape(self._act, behaviour, self._first_state, self._newest)
        observations = np.zeros((length + 1, *self._newest.observation.shape), self._newest.observation.dtype)
        blank_extras = {name: np.zeros((length, *x.shape), x.dtype) for name, x in extras.items()}
        first_memory = jax.tree.map(np.copy, self._first_state.memory)
        self._shelf = self._put(_Shelf(observations, blank_extras, first_memory, self._first_state))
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

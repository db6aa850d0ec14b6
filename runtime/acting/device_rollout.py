"""Acting on an accelerator, where every copy to or from the host counts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.batched import BatchedEnv
from oribi.runtime.acting.act import Act, ActorState, Extras
from oribi.runtime.acting.collector import Snapshot
from oribi.runtime.acting.rollouts import Assignment, SteppedRollout, stack
from oribi.runtime.blocks import Blocks, cut_blocks
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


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

"""Observations on their way from the host to an actor's device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.steps import TimeStep
from oribi.trees import Tree


@jax.jit
def _push(stacks: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([stacks[:, newest.shape[1] :], newest], axis=1)


@jax.jit
def _replace_row(stacks: jax.Array, row: jax.Array, stack: jax.Array) -> jax.Array:
    return stacks.at[row].set(stack)


class Uploader:
    """With `frames` above 1, only the newest frame of a stack crosses, except where an episode begins."""

    def __init__(self, device: Any, frames: int) -> None:
        self._device, self._frames = device, frames
        self._stacks: jax.Array | None = None

    def __call__(self, step: TimeStep) -> Tree:
        """The step's observation on the device."""
        if self._frames == 1:
            return jax.device_put(step.observation, self._device)
        stacks = jax.device_put(step.observation, self._device) if self._stacks is None else self._stacks
        depth = step.observation.shape[1] // self._frames
        stacks = _push(stacks, np.ascontiguousarray(step.observation[:, -depth:]))
        for row in np.flatnonzero(step.first):
            stacks = _replace_row(stacks, row, step.observation[row])
        self._stacks = stacks
        return stacks

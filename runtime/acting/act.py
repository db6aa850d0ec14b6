"""The agent's choice of actions for a batch of envs, as one pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent, Context
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.steps import Array, TimeStep, Trajectory
from oribi.trees import Tree


class Briefing(NamedTuple):
    """What stays the same throughout an unroll."""

    params: Tree
    clock: Array  # steps and progress
    env_position: Array


Act = Callable[[Briefing, TimeStep, Tree, Array], tuple[Array, dict[str, Array], Tree, Array]]


def make_key(*stream: int) -> np.ndarray:
    """Raw key data for one of a run's random streams. It needs no compilation."""
    return np.random.SeedSequence(stream).generate_state(2)


def wrap_key(key_data: Array) -> jax.Array:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def make_act(agent: Agent, model: BuiltModel) -> Act:
    def act(briefing: Briefing, step: TimeStep, memory: Tree, key_data: Array) -> Any:
        key, next_key = jax.random.split(wrap_key(key_data))
        prediction, memory = model.step(briefing.params, step, memory)
        action, extras = agent.act(
            prediction, Context(briefing.clock[0], briefing.clock[1], key, briefing.env_position)
        )
        rows, width = step.previous_action.shape
        if action.shape not in ((rows, width), (rows * width,)):
            raise OribiError(f"{type(agent).__name__}.act returned actions {action.shape}, not {(rows, width)}.")
        if any(x.shape[:1] != (rows,) for x in extras.values()):
            raise OribiError(f"Each extra that {type(agent).__name__}.act returns needs a leading axis of {rows}.")
        return action.reshape(rows, width).astype(jnp.float32), extras, memory, jax.random.key_data(next_key)

    return jax.jit(act)


def blank_trajectory(act: Act, model: BuiltModel, envs: int) -> Trajectory:
    """Traces acting for `envs` envs, and returns one blank unroll of one transition with the shapes it gives."""
    briefing = Briefing(model.param_shapes, np.zeros(2, np.float32), np.zeros(envs, np.float32))
    _, extras, memory, _ = jax.eval_shape(
        act, briefing, model.spec.blank_step(envs), model.blank_memory(envs), make_key(0)
    )
    return Trajectory(
        model.spec.blank_step(2, 1),
        {name: np.zeros((1, 1, *x.shape[1:]), x.dtype) for name, x in extras.items()},
        jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), memory),
    )

"""All that the learner keeps on its devices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from oribi.agents import Agent, Context
from oribi.networks import normalizer
from oribi.networks.built_model import BuiltModel
from oribi.runtime.keys import wrap_key
from oribi.steps import Array
from oribi.trees import Tree

AXIS = "devices"  # The learner's pure functions run under a map, over an axis of this name.
sum_over_devices = functools.partial(jax.lax.psum, axis_name=AXIS)


class LearnerState(NamedTuple):
    """The same on every device. Checkpoints name their arrays after these fields."""

    params: Tree
    agent: Tree  # from `Agent.initial_state`
    rewards: normalizer.Moments
    updates: jax.Array  # those that were applied
    key: jax.Array  # raw key data. It never changes: each update folds its own number into it.
    optimizer: optax.OptState


def initial_state(agent: Agent, model: BuiltModel, key_data: Array, params: Tree | None = None) -> LearnerState:
    """The state of a new run, with new parameters unless some are given."""
    params_key, key = jax.random.split(wrap_key(key_data))
    params = model.init(params_key) if params is None else params
    state = LearnerState(
        params=params,
        agent=agent.initial_state(params),
        rewards=normalizer.initial_moments(),
        updates=jnp.zeros((), jnp.int32),
        key=jax.random.key_data(key),
        optimizer=agent.make_optimizer(Context(jnp.zeros(()), jnp.zeros(()), key)).init(params["weights"]),
    )
    # A weak type would become a strong one in the first update, and the second would then compile again.
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.result_type(x)), state)


def compile_initial_state(agent: Agent, model: BuiltModel) -> Callable[[Array, Tree | None], LearnerState]:
    """`initial_state` for this agent and model, under `jax.jit`."""
    return jax.jit(functools.partial(initial_state, agent, model))

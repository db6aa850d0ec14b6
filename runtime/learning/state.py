"""All that the learner keeps on its devices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from oribi.agents import Agent, Context
from oribi.networks import normalizer
from oribi.networks.building import places
from oribi.networks.building.places import Place
from oribi.networks.built_model import BuiltModel
from oribi.runtime.keys import make_key, wrap_key
from oribi.runtime.learning.optimizers import Optimizers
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
    optimizer: optax.OptState  # the network's
    part_optimizers: dict[str, optax.OptState]


def initial_state(agent: Agent, model: BuiltModel, key_data: Array, given: dict[Place, Tree]) -> LearnerState:
    """The state of a new run, with new parameters wherever none are given."""
    params_key, key = jax.random.split(wrap_key(key_data))
    is_complete = given.keys() == places.by_place(model.param_shapes).keys()
    params = places.nest(given if is_complete else places.by_place(model.init(params_key)) | given)
    optimizers = Optimizers(agent, model, Context(jnp.zeros(()), jnp.zeros(()), key))
    optimizer, part_optimizers = optimizers.init(model.trainable(params))
    state = LearnerState(
        params=params,
        agent=agent.initial_state(params),
        rewards=normalizer.initial_moments(),
        updates=jnp.zeros((), jnp.int32),
        key=jax.random.key_data(key),
        optimizer=optimizer,
        part_optimizers=part_optimizers,
    )
    # A weak type would become a strong one in the first update, and the second would then compile again.
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.result_type(x)), state)


class InitialState(NamedTuple):
    """`initial_state` for one agent and model."""

    make: Callable[[Array, dict[Place, Tree]], LearnerState]
    shapes: LearnerState


def compile_initial_state(agent: Agent, model: BuiltModel) -> InitialState:
    """It is traced now, and compiled on first use."""
    make = jax.jit(functools.partial(initial_state, agent, model))
    return InitialState(make, jax.eval_shape(make, make_key(0), places.by_place(model.param_shapes)))

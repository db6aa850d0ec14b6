"""Random inputs for an agent's methods, with no env and no learner."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import oribi
from oribi.agents import Context
from oribi.agents.agent import make_batch
from oribi.envs.spaces import describe_spaces
from oribi.networks.built_model import BuiltModel
from oribi.networks.checks import random_params, random_steps
from oribi.networks.model import spaces_of
from oribi.types import Trajectory
from toy_envs import UNIT

UNROLLS = 4
CONTEXT = Context(
    jnp.zeros(()), jnp.zeros(()), jax.random.key(0), unroll_keys=jax.random.split(jax.random.key(1), UNROLLS)
)


def model_and_params(agent, observation_space=UNIT, action_space=None, info=None, **network):
    spec = describe_spaces(observation_space, spaces.Discrete(3) if action_space is None else action_space, info or {})
    network = oribi.Network(**{"dense": (8,)} | network)
    needs = agent.network_needs(spaces_of(spec), network)
    model = BuiltModel(network.replace(**needs.settings), spec, agent.outputs(), needs, agent.own_parts)
    return model, random_params(model, np.random.default_rng(0))


def loss_inputs(agent, **spaces_and_network):
    """A model, parameters, a state and a batch of whole episodes' first steps, in which the agent itself has acted."""
    model, params = model_and_params(agent, **spaces_and_network)
    length = agent.unroll_length + getattr(agent, "burn_in", 0)
    steps, memory = (
        random_steps(model.spec, np.random.default_rng(0), length + 1, UNROLLS),
        model.initial_memory(UNROLLS),
    )

    @jax.jit
    def act_throughout(params, steps):
        prediction, _ = model.unroll(params, steps, memory)

        def act(time):
            key = jax.random.fold_in(CONTEXT.key, time)
            return agent.act(prediction[time], Context(0.0, 0.0, key, jnp.zeros(UNROLLS)))

        return jax.lax.map(act, jnp.arange(length))

    steps.previous_action[1:], extras = jax.device_get(act_throughout(params, steps))
    return model, params, agent.initial_state(params), make_batch(agent, Trajectory(steps, extras, memory))

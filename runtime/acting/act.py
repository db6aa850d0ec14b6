"""The agent's choice of actions for a batch of envs, as one pure function."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent, Context
from oribi.errors import OribiError
from oribi.networks import Prediction
from oribi.networks.built_model import BuiltModel
from oribi.runtime.keys import make_key, wrap_key
from oribi.runtime.monitoring.progress import Clock
from oribi.runtime.steering import traced_agent
from oribi.steps import Array, TimeStep, Trajectory
from oribi.trees import Tree


class Behaviour(NamedTuple):
    """The behaviour policy: what decides an actor's actions throughout one unroll."""

    params: Tree
    clock: Clock
    env_position: Array  # [N]


class ActorState(NamedTuple):
    """What an actor carries from one step to the next."""

    memory: Tree  # [N, ...]
    key: Array  # raw key data


Extras = dict[str, Array]
Act = Callable[[Behaviour, ActorState, TimeStep], tuple[Array, Extras, ActorState]]


def act(
    agent: Agent, model: BuiltModel, behaviour: Behaviour, state: ActorState, step: TimeStep
) -> tuple[Array, Extras, ActorState]:
    """Actions `[N, A]` for the steps `[N]`, what the agent records beside them, and the actor's next state."""
    key, next_key = jax.random.split(wrap_key(state.key))
    prediction, memory = model.step(behaviour.params, step, state.memory)
    context = Context(behaviour.clock.steps, behaviour.clock.progress, key, behaviour.env_position)
    agent = traced_agent(agent, behaviour.clock)
    action, extras = choose_actions(agent, prediction, context, step.previous_action.shape)
    return action, extras, ActorState(memory, jax.random.key_data(next_key))


def choose_actions(
    agent: Agent, prediction: Prediction, context: Context, shape: tuple[int, int]
) -> tuple[Array, Extras]:
    """`Agent.act`, held to actions of that shape."""
    action, extras = agent.act(prediction, context)
    envs, action_size = shape
    if action.shape not in ((envs, action_size), (envs * action_size,)):
        raise OribiError(f"{type(agent).__name__}.act returned actions {action.shape}, not {(envs, action_size)}.")
    if any(x.shape[:1] != (envs,) for x in extras.values()):
        raise OribiError(f"Each extra that {type(agent).__name__}.act returns needs a leading axis of {envs}.")
    return action.reshape(shape).astype(jnp.float32), extras


def compile_act(agent: Agent, model: BuiltModel) -> Act:
    """`act` for this agent and model, under `jax.jit`."""
    return jax.jit(functools.partial(act, agent, model))


def trace_act(act: Act, model: BuiltModel, envs: int, clock: Clock) -> Trajectory:
    """Traces acting for `envs` envs, and returns one blank unroll of one transition with the shapes that it gives."""
    behaviour = Behaviour(model.param_shapes, clock, np.zeros(envs, np.float32))
    state = ActorState(model.blank_memory(envs), make_key(0))
    _, extras, _ = jax.eval_shape(act, behaviour, state, model.spec.blank_step(envs))
    blank_extras = {name: np.zeros((1, 1, *x.shape[1:]), x.dtype) for name, x in extras.items()}
    return Trajectory(model.spec.blank_step(2, 1), blank_extras, model.blank_memory(1))

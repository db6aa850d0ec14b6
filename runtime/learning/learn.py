"""Learning from one whole batch, as a pure function of one device's share of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from oribi.agents import Agent, Context
from oribi.agents.settings import make_batch
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.keys import wrap_key
from oribi.runtime.learning import chunks, statistics
from oribi.runtime.learning.gradient import mean_gradient
from oribi.runtime.learning.metrics import Metrics
from oribi.runtime.learning.state import AXIS, LearnerState
from oribi.runtime.learning.update import apply_gradient
from oribi.runtime.monitoring.progress import Clock
from oribi.runtime.steering import traced_agent
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class WholeBatch(NamedTuple):
    """`batch_size` unrolls, before they are cut into minibatches and chunks."""

    trajectory: Trajectory
    importance_weights: Array  # [B], on any scale
    acting_params: Tree | None = None  # where gradients are taken, if not at the current parameters


def learn(
    agent: Agent,
    model: BuiltModel,
    state: LearnerState,
    batch: WholeBatch,
    clock: Clock,
    *,
    fresh: bool,
    minibatches: int,
    chunking: chunks.Chunking,
) -> tuple[LearnerState, Metrics, jax.Array | None]:
    """`prepare`, and an update for each minibatch of each epoch. The share must divide into `minibatches`.

    A `fresh` batch also counts toward the running statistics. Its rewards do so first, so that they are scaled well.
    Its observations do so last, so that the learner's policy stays the actor's until an update changes it.

    Returns:
        The next state, the metrics `[updates, names]`, and the last epoch's priorities `[B]` if the loss gives any.
    """
    agent = traced_agent(agent, clock)
    if fresh:
        state = state._replace(rewards=statistics.observe_rewards(agent, state.rewards, batch.trajectory))
    trajectory = _prepared(agent, model, state, batch.trajectory, chunking)
    importance_weights = batch.importance_weights / jax.lax.pmax(batch.importance_weights.max(), AXIS)
    epochs, _ = agent.passes()

    def update(state: LearnerState, unrolls: jax.Array | None) -> tuple[LearnerState, Tree]:
        minibatch = trajectory if unrolls is None else trajectories.take(trajectory, unrolls)
        weights = importance_weights if unrolls is None else importance_weights[unrolls]
        context = Context(clock.steps, clock.progress, jax.random.fold_in(wrap_key(state.key), state.updates))
        differentiated = state if batch.acting_params is None else state._replace(params=batch.acting_params)
        chunk_size = chunking.size(minibatch)
        gradient = mean_gradient(agent, model, differentiated, minibatch, weights, context, chunk_size)
        state, metrics = apply_gradient(agent, model, state, gradient, context)
        return state, (metrics, gradient.priorities)

    dealt = deal_minibatches(state, trajectory.num_unrolls, epochs, minibatches) if minibatches > 1 else None
    state, (metrics, priorities) = jax.lax.scan(update, state, dealt, length=epochs * minibatches)
    if priorities is not None:
        priorities = priorities[-minibatches:].ravel()
        if dealt is not None:  # Put them back in the order of the batch.
            priorities = priorities[dealt[-minibatches:].ravel().argsort()]
    if fresh:
        moments = statistics.observe_observations(model, state.params["normalizer"], trajectory)
        state = state._replace(params=state.params | {"normalizer": moments})
    return state, metrics, priorities


def deal_minibatches(state: LearnerState, num_unrolls: int, epochs: int, minibatches: int) -> jax.Array:
    """`[epochs * minibatches, num_unrolls / minibatches]`: which of this device's unrolls each update gets.

    Unrolls lie in groups of `minibatches` neighbours. In each epoch, each group is shuffled and deals one unroll to
    each minibatch. A group's shuffles follow from its number in the whole batch, so the minibatches are the same on
    any number of devices, and no unroll has to leave its device.
    """
    groups = num_unrolls // minibatches
    _, dealing_key = jax.random.split(wrap_key(state.key))
    batch_key = jax.random.fold_in(dealing_key, state.updates)

    def shuffle(group: jax.Array) -> jax.Array:
        key = jax.random.fold_in(batch_key, jax.lax.axis_index(AXIS) * groups + group)
        order = jax.random.bits(key, (epochs, minibatches)).argsort(axis=1)
        return group * minibatches + order.ravel()

    return jax.vmap(shuffle, out_axes=1)(jnp.arange(groups))


def _prepared(
    agent: Agent, model: BuiltModel, state: LearnerState, trajectory: Trajectory, chunking: chunks.Chunking
) -> Trajectory:
    """The trajectory with the extras of `Agent.prepare`."""
    scale = statistics.reward_scale(agent, state.rewards)

    def prepare(chunk: Trajectory) -> dict[str, jax.Array]:
        extras = agent.prepare(model, state.params, state.agent, make_batch(agent, chunk, scale))
        for name, array in extras.items():
            if jnp.shape(array)[1:2] != (chunk.num_unrolls,):
                raise OribiError(
                    f"{type(agent).__name__}.prepare returned {name} of shape {jnp.shape(array)}, "
                    f"but it must begin with {chunk.valid.shape}, as batch.rewards does."
                )
        return extras

    extras = chunks.map_chunks(prepare, trajectory, chunking.size(trajectory))
    return trajectory._replace(extras=trajectory.extras | extras)

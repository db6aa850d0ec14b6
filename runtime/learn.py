"""One step of the optimiser, as a pure function.

Learning from one whole batch, as a pure function of one device's share of it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from oribi.agents import Agent, Context
from oribi.agents.agent import make_batch
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.networks.parts import describe_shapes
from oribi.runtime import gradient as chunks
from oribi.runtime import gradient as statistics
from oribi.runtime import trajectories
from oribi.runtime.component import wrap_key
from oribi.runtime.gradient import AXIS, Gradient, LearnerState, Optimizers, dormant_units, mean_gradient
from oribi.runtime.hyperparameters import traced_agent
from oribi.runtime.metrics import COUNT, FINITE, Hyperparameters, Metrics, for_the_agent
from oribi.types import Array, Trajectory, Tree


def apply_gradient(
    agent: Agent, model: BuiltModel, state: LearnerState, gradient: Gradient, context: Context
) -> tuple[LearnerState, Metrics]:
    """The state after the update. It stays as it was if no transition was valid, or the result is not finite."""
    optimizers, states = Optimizers(agent, model, context), (state.optimizer, state.part_optimizers)
    trainable, states = optimizers.update(model.trainable(state.params), gradient.trainable, states)
    updates = state.updates + 1
    metrics = for_the_agent(gradient.metrics)
    params = agent.next_params(model.constrain(model.with_trainable(state.params, trainable)), metrics, updates)
    _check_unchanged_shapes(agent, "next_params", params, state.params)
    agent_state = agent.next_state(state.agent, params, metrics, updates)
    _check_unchanged_shapes(agent, "next_state", agent_state, state.agent)
    proposed = LearnerState(params, agent_state, state.rewards, updates, state.key, *states)

    # On one long vector, because a reduction for each leaf takes seconds to compile.
    changed, _ = ravel_pytree((model.trainable(params), agent_state, states, gradient.metrics["loss"]))
    finite = jnp.isfinite(changed).all()
    proposed = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), proposed, state)
    state = jax.lax.cond(finite & (gradient.transitions > 0), lambda: proposed, lambda: state)

    flat_gradient, _ = ravel_pytree(gradient.trainable)
    own = {"gradient_norm": jnp.linalg.norm(flat_gradient), FINITE: finite, COUNT: gradient.transitions}
    return state, Metrics.stack(dormant_units(gradient.trainable) | gradient.metrics | own)


def _check_unchanged_shapes(agent: Agent, method: str, new: Tree, old: Tree) -> None:
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        found, needed = describe_shapes(new)[:300], describe_shapes(old)[:300]
        raise OribiError(f"{type(agent).__name__}.{method} returned {found}, but it must keep the shapes {needed}.")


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
    hparams: Hyperparameters,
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
    agent = traced_agent(agent, hparams)
    if fresh:
        state = state._replace(rewards=statistics.observe_rewards(agent, state.rewards, batch.trajectory))
    trajectory = _prepared(agent, model, state, batch.trajectory, chunking)
    importance_weights = batch.importance_weights / jax.lax.pmax(batch.importance_weights.max(), AXIS)
    epochs, _ = agent.passes()

    def update(state: LearnerState, unrolls: jax.Array | None) -> tuple[LearnerState, Tree]:
        minibatch = trajectory if unrolls is None else trajectories.take(trajectory, unrolls)
        weights = importance_weights if unrolls is None else importance_weights[unrolls]
        context = Context(hparams.steps, hparams.progress, jax.random.fold_in(wrap_key(state.key), state.updates))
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

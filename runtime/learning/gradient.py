"""The gradient of an agent's loss over all devices, as a pure function of one device's share of a minibatch."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oribi.agents import Agent, Context, Loss
from oribi.agents.settings import make_batch
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.learning import chunks
from oribi.runtime.learning.metrics import COUNT, Metrics, per_transition
from oribi.runtime.learning.state import AXIS, LearnerState, sum_over_devices
from oribi.runtime.learning.statistics import reward_scale
from oribi.steps import Trajectory
from oribi.trees import Tree


class Gradient(NamedTuple):
    """Means over the valid transitions of all devices."""

    trainable: Tree  # laid out as by `BuiltModel.trainable`
    metrics: dict[str, jax.Array]
    transitions: jax.Array  # the number of valid transitions
    priorities: jax.Array | None  # [B], for this device's unrolls


def mean_gradient(
    agent: Agent,
    model: BuiltModel,
    state: LearnerState,
    trajectory: Trajectory,
    importance_weights: jax.Array,
    context: Context,
    chunk_size: int,
) -> Gradient:
    """Sums over chunks and devices, and only then divides. So any split of a minibatch gives the same gradient."""
    scale = reward_scale(agent, state.rewards)
    trainable = model.trainable(state.params)
    first_unroll_here = jax.lax.axis_index(AXIS) * trajectory.num_unrolls

    def summed_loss(trainable: Tree, start: jax.Array) -> tuple[jax.Array, tuple[Metrics, jax.Array | None]]:
        batch = make_batch(agent, chunks.take_chunk(trajectory, start, chunk_size), scale)
        own_key = jax.random.fold_in(context.key, first_unroll_here + start)
        numbers = first_unroll_here + start + jnp.arange(chunk_size)
        unroll_keys = jax.vmap(jax.random.fold_in, (None, 0))(context.key, ~numbers)  # apart from any `own_key`
        own_context = Context(context.steps, context.progress, own_key, unroll_keys=unroll_keys)
        loss = agent.loss(model, model.with_trainable(state.params, trainable), state.agent, batch, own_context)
        valid = batch.valid[-agent.unroll_length :]  # Any steps before these are a burn-in.
        _check_shapes(agent, loss, valid.shape)
        weighted = loss.per_step * jax.lax.dynamic_slice_in_dim(importance_weights, start, chunk_size)[None]
        terms = per_transition(agent, dataclasses.replace(loss, per_step=weighted), batch)
        measures = Metrics.stack(terms | {COUNT: valid})
        sums = Metrics(measures.names, jnp.where(valid[None], measures.values, 0.0).sum((1, 2)))
        return jnp.where(valid, weighted, 0.0).sum(), (sums, loss.priorities)

    def add_chunk(gradient: Tree, start: jax.Array) -> tuple[Tree, Tree]:
        more, results = jax.grad(summed_loss, has_aux=True)(trainable, start)
        return jax.tree.map(jnp.add, gradient, more), results

    zeros = jax.tree.map(jnp.zeros_like, trainable)
    gradient, (by_chunk, priorities) = jax.lax.scan(add_chunk, zeros, chunks.chunk_starts(trajectory, chunk_size))
    gradient, sums = sum_over_devices((gradient, Metrics(by_chunk.names, by_chunk.values.sum(0))))
    count = sums.unstack()[COUNT]
    gradient, means = jax.tree.map(lambda x: x / jnp.maximum(count, 1), (gradient, sums))
    metrics = {name: mean for name, mean in means.unstack().items() if name != COUNT}
    return Gradient(gradient, metrics, count, None if priorities is None else priorities.ravel())


def _check_shapes(agent: Agent, loss: Loss, shape: tuple[int, ...]) -> None:
    name = type(agent).__name__
    if not isinstance(loss, Loss):
        raise OribiError(f"{name}.loss returned a {type(loss).__name__}. Return oribi.agents.Loss(per_step).")
    arrays = {"per_step": loss.per_step, "values": loss.values, "targets": loss.targets}
    arrays |= {name: metric for name, metric in loss.metrics.items() if jnp.ndim(metric)}
    needed = [(part, array, shape) for part, array in arrays.items()]
    for part, array, expected in [*needed, ("priorities", loss.priorities, shape[1:])]:
        if array is not None and jnp.shape(array) != expected:
            raise OribiError(
                f"{name}.loss returned {part} of shape {jnp.shape(array)}, but {expected} is needed. "
                "Give a number for each transition, [unroll_length, B], and one priority for each unroll. "
                "A metric may also be a scalar."
            )

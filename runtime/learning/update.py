"""One update as a pure function of one device's share of the batch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from oribi.agents import Agent, Context, Loss
from oribi.agents.agent import make_batch
from oribi.errors import OribiError
from oribi.networks import normalizer
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.act import wrap_key
from oribi.runtime.columns import map_columns
from oribi.steps import Trajectory
from oribi.trees import Tree

AXIS = "devices"
_NORMALIZED_REWARD_SIZE = 0.1  # keeps values of order 1 to 10 at the usual discounts
_total = functools.partial(jax.lax.psum, axis_name=AXIS)


class State(NamedTuple):
    """All that the learner keeps besides the optimiser's state."""

    params: Tree
    agent: Tree
    rewards: normalizer.Moments
    updates: jax.Array
    key: jax.Array


def initial_state(agent: Agent, params: Tree, key: jax.Array) -> tuple[State, optax.OptState]:
    state = State(params, agent.initial_state(params), normalizer.initial_moments(), jnp.zeros((), jnp.int32), key)
    optimizer = agent.make_optimizer(Context(jnp.zeros(()), jnp.zeros(()), wrap_key(key)))
    # Weak types would harden in the first update, and make the second one compile again.
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.result_type(x)), (state, optimizer.init(params["weights"])))


def reward_scale(agent: Agent, rewards: normalizer.Moments) -> jax.Array | float:
    if not agent.normalize_rewards:
        return 1.0
    return _NORMALIZED_REWARD_SIZE * jax.lax.rsqrt(rewards["variance"] + rewards["mean"] ** 2 + 1e-12)


def prepare(agent: Agent, model: BuiltModel, chunk: int, state: State, trajectory: Trajectory) -> dict[str, jax.Array]:
    scale = reward_scale(agent, _updated_rewards(agent, state, trajectory, True))
    extras = jax.lax.map(
        lambda start: agent.prepare(
            model, state.params, state.agent, make_batch(agent, _chunk(trajectory, start, chunk), scale)
        ),
        jnp.arange(0, trajectory.num_unrolls, chunk),
    )
    return {
        name: x.swapaxes(0, 1).reshape(x.shape[1], trajectory.num_unrolls, *x.shape[3:]) for name, x in extras.items()
    }


def update(
    agent: Agent,
    model: BuiltModel,
    chunk: int,
    state: State,
    optimizer_state: optax.OptState,
    acting_params: Tree | None,
    clock: jax.Array,
    trajectory: Trajectory,
    weights: jax.Array,
) -> tuple[State, optax.OptState, dict[str, jax.Array], jax.Array | None]:
    """Sums gradients over chunks of `chunk` unrolls and over devices, and divides by the count of valid steps.

    `clock` holds steps, progress, and whether this batch is to be added to the running statistics.
    """
    context = Context(clock[0], clock[1], jax.random.fold_in(wrap_key(state.key), state.updates))
    observe = clock[2] > 0
    rewards = _updated_rewards(agent, state, trajectory, observe)
    weights = weights / jax.lax.pmax(weights.max(), AXIS)
    params = state.params if acting_params is None else acting_params

    names: list[str] = []

    def chunk_loss(trainable: Tree, start: jax.Array) -> tuple[jax.Array, Tree]:
        batch = make_batch(agent, _chunk(trajectory, start, chunk), reward_scale(agent, rewards))
        key = jax.random.fold_in(context.key, jax.lax.axis_index(AXIS) * trajectory.num_unrolls + start)
        loss = agent.loss(model, params | {"weights": trainable}, state.agent, batch, Context(clock[0], clock[1], key))
        valid = batch.valid[-agent.unroll_length :]
        weighted = jax.lax.dynamic_slice_in_dim(weights, start, chunk)[None]
        measures = _measures(agent, loss, valid.shape, weighted) | {"_count": valid}
        names[:] = measures
        sums = jnp.where(valid[None], jnp.stack(list(measures.values()), dtype=jnp.float32), 0.0).sum((1, 2))
        return jnp.where(valid, measures["loss"], 0.0).sum(), (sums, loss.priorities)

    def accumulate(so_far: Tree, start: jax.Array) -> tuple[Tree, Tree]:
        gradient, results = jax.grad(chunk_loss, has_aux=True)(params["weights"], start)
        return jax.tree.map(jnp.add, so_far, gradient), results

    zeros = jax.tree.map(jnp.zeros_like, params["weights"])
    gradient, (sums, priorities) = jax.lax.scan(accumulate, zeros, jnp.arange(0, trajectory.num_unrolls, chunk))
    gradient, sums = _total((gradient, sums.sum(0)))
    count = sums[-1]
    gradient, means = jax.tree.map(lambda x: x / jnp.maximum(count, 1), (gradient, sums))
    metrics = dict(zip(names[:-1], means, strict=False))

    changes, new_optimizer_state = agent.make_optimizer(context).update(
        gradient, optimizer_state, state.params["weights"]
    )
    seen = jax.tree.map(lambda x: x[:-1], trajectory.steps.observation)
    new_params = {
        "weights": model.constrain(optax.apply_updates(state.params["weights"], changes)),
        "normalizer": model.normalizer.update(state.params["normalizer"], seen, trajectory.valid & observe, _total),
    }
    agent_state = agent.next_state(state.agent, new_params, metrics, state.updates + 1)
    proposed = State(new_params, agent_state, rewards, state.updates + 1, state.key), new_optimizer_state
    # One long vector, because a reduction for each leaf takes seconds to compile.
    finite = jnp.isfinite(ravel_pytree((proposed, metrics["loss"]))[0]).all()
    proposed = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), proposed, (state, optimizer_state))
    state, optimizer_state = jax.lax.cond(finite & (count > 0), lambda: proposed, lambda: (state, optimizer_state))
    metrics |= {"gradient_norm": jnp.linalg.norm(ravel_pytree(gradient)[0]), "_finite": finite, "_count": count}
    return state, optimizer_state, metrics, None if priorities is None else priorities.reshape(trajectory.num_unrolls)


def _chunk(trajectory: Trajectory, start: jax.Array, width: int) -> Trajectory:
    return map_columns(lambda axis, x: jax.lax.dynamic_slice_in_dim(x, start, width, axis), trajectory)


def _updated_rewards(agent: Agent, state: State, trajectory: Trajectory, observe: jax.Array | bool) -> Tree:
    if not agent.normalize_rewards:
        return state.rewards
    # Until a reward has been seen there is no size to divide by, so every batch counts.
    observe |= state.rewards["variance"] + state.rewards["mean"] ** 2 == 0
    return normalizer.update_moments(
        state.rewards, make_batch(agent, trajectory).rewards, trajectory.valid & observe, _total
    )


def _measures(agent: Agent, loss: Loss, shape: tuple[int, ...], weights: jax.Array) -> dict[str, jax.Array]:
    """Everything that is to be averaged over transitions, once its shape has been checked."""
    name = type(agent).__name__
    if not isinstance(loss, Loss):
        raise OribiError(f"{name}.loss returned a {type(loss).__name__}. Return oribi.agents.Loss(per_step).")
    arrays = {"per_step": loss.per_step, "values": loss.values, "targets": loss.targets, "priorities": loss.priorities}
    for part, array in (arrays | loss.metrics).items():
        expected = shape[1:] if part == "priorities" else shape
        if array is not None and jnp.shape(array) != expected:
            raise OribiError(
                f"{name}.loss returned {part} of shape {jnp.shape(array)}, but {expected} is needed. "
                "Give a number for each transition, [unroll_length, B], and one priority for each unroll."
            )
    measures = loss.metrics | {"loss": loss.per_step * weights}
    if loss.values is not None and loss.targets is not None:
        for label, x in (("_target", loss.targets), ("_error", loss.targets - loss.values)):
            measures |= {label: x, f"{label}_square": x**2}
    return measures

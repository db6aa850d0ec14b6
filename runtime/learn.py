"""Learning from one batch, as a pure function of the learner's state and one device's share of the batch.

`learn` is the same on the host loop and in the compiled loop. It updates the running statistics, lets the agent
prepare the batch, and takes an optimiser step for each minibatch of each epoch. A step that is not finite is skipped.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from oribi.agents import Agent, Context
from oribi.agents.agent import clipped_rewards, make_batch
from oribi.errors import OribiError, suggestion
from oribi.networks import normalizer
from oribi.networks.built_model import BuiltModel
from oribi.networks.parts import LEARNED_STATE, NORMALIZER, ParamPath, by_path, describe_shapes, nest
from oribi.runtime import trajectories
from oribi.runtime.component import make_key, wrap_key
from oribi.runtime.gradient import AXIS, Chunking, Gradient, dormant_units, map_chunks, mean_gradient, sum_over_devices
from oribi.runtime.hyperparameters import Hyperparameters, traced_agent
from oribi.runtime.metrics import Metrics, for_the_agent, sum_updates
from oribi.runtime.reuse import reusable
from oribi.types import Array, Trajectory, Tree

_NORMALIZED_REWARD_SIZE = 0.1  # keeps values of order 1 to 10 at the usual discounts
_LEAST_SQUARE = 1e-12
_LARGE_ARRAY = 8192  # numbers


class LearnerState(NamedTuple):
    """All that learning changes, the same on every device. Checkpoints name their arrays after these fields."""

    params: Tree
    agent: Tree  # from `Agent.initial_state`
    rewards: normalizer.Moments
    updates: jax.Array  # the count of those that were applied
    key: jax.Array  # raw key data. It never changes: each update folds its own number into it.
    optimizer: optax.OptState  # the network's
    part_optimizers: dict[str, optax.OptState]

    @property
    def statistics(self) -> tuple[normalizer.Moments, Tree]:
        """The running moments of the rewards and of the observations."""
        return self.rewards, self.params["normalizer"]

    def with_statistics(self, rewards: normalizer.Moments, observations: Tree) -> "LearnerState":
        """The state with other `statistics`."""
        return self._replace(rewards=rewards, params=self.params | {"normalizer": observations})


class WholeBatch(NamedTuple):
    """`batch_size` unrolls, before they are cut into minibatches and chunks."""

    trajectory: Trajectory
    importance_weights: Array  # [B], on any scale. Those of a fresh batch are equal.
    acting_params: Tree | None = None  # where gradients are taken, if not at the current parameters

    def padded(self, size: int) -> "WholeBatch":
        """The batch with further unrolls in which no transition is valid. They repeat its own, and their weights."""
        if size == self.trajectory.num_unrolls:
            return self
        weights = self.importance_weights[np.arange(size) % self.trajectory.num_unrolls]
        return WholeBatch(trajectories.pad(self.trajectory, size), weights, self.acting_params)


def learn(
    agent: Agent,
    model: BuiltModel,
    state: LearnerState,
    batch: WholeBatch,
    hparams: Hyperparameters,
    *,
    fresh: bool,
    minibatches: int,
    chunking: Chunking,
) -> tuple[LearnerState, Metrics, jax.Array | None]:
    """Learns from this device's share of a batch, which must divide into `minibatches`.

    A `fresh` batch also counts toward the running statistics. Its rewards count before the updates, so that their
    scale includes this batch. Its observations count after them, so that the first update sees the actor's policy.

    Returns:
        The next state, the metric sums from `sum_updates`, and the last epoch's priorities `[B]` if the loss gives any.
    """
    agent = traced_agent(agent, hparams)
    if fresh:
        state = state._replace(rewards=_observe_rewards(agent, state.rewards, batch.trajectory))
    scale = reward_scale(agent, state.rewards)
    trajectory = _prepare(agent, model, state, batch.trajectory, scale, chunking)
    weights, take, (epochs, _) = batch.importance_weights, trajectories.take, agent.passes()
    weights = jnp.ones_like(weights) if fresh else weights / jax.lax.pmax(weights.max(), AXIS)
    if agent.shuffles_transitions and model.network.memory == "none" and minibatches > 1:
        take, weights = trajectories.take_transitions, weights.repeat(len(trajectory.valid))

    def update(state: LearnerState, unrolls: jax.Array | None) -> tuple[LearnerState, Tree]:
        minibatch = trajectory if unrolls is None else take(trajectory, unrolls)
        key = jax.random.fold_in(wrap_key(state.key), state.updates)
        context = Context(hparams.steps, hparams.progress, key, updates=state.updates)
        gradient = mean_gradient(
            agent,
            model,
            batch.acting_params or state.params,
            state.agent,
            minibatch,
            context,
            reward_scale=scale,
            importance_weights=weights if unrolls is None else weights[unrolls],
            chunk_size=chunking.size(minibatch),
        )
        state, finite = _apply_gradient(agent, model, state, gradient, context)
        norm = jnp.linalg.norm(ravel_pytree(gradient.trainable)[0])
        means = Metrics.stack(dormant_units(gradient.trainable) | gradient.metrics | {"gradient_norm": norm})
        return state, ((means, gradient.transitions, finite), gradient.priorities)

    dealt = deal_minibatches(state, len(weights), epochs, minibatches) if minibatches > 1 else None
    state, (by_update, priorities) = jax.lax.scan(update, state, dealt, length=epochs * minibatches)
    if priorities is not None:
        priorities = priorities[-minibatches:].ravel()
        if dealt is not None:  # Put them back in the order of the batch.
            priorities = priorities[dealt[-minibatches:].ravel().argsort()]
    if fresh:
        state = state.with_statistics(state.rewards, _observe_observations(model, state.statistics[1], trajectory))
    return state, sum_updates(*by_update), priorities


def deal_minibatches(state: LearnerState, num_unrolls: int, epochs: int, minibatches: int) -> jax.Array:
    """The indices `[epochs * minibatches, num_unrolls / minibatches]` of this device's unrolls in each update.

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


def _prepare(
    agent: Agent, model: BuiltModel, state: LearnerState, trajectory: Trajectory, scale: Any, chunking: Chunking
) -> Trajectory:
    """The trajectory with the extras of `Agent.prepare`. `scale` is the factor on the rewards."""

    def prepare(chunk: Trajectory) -> dict[str, jax.Array]:
        extras = agent.prepare(model, state.params, state.agent, make_batch(agent, chunk, scale))
        for name, array in extras.items():
            if jnp.shape(array)[1:2] != (chunk.num_unrolls,):
                raise OribiError(
                    f"{type(agent).__name__}.prepare returned {name} of shape {jnp.shape(array)}, "
                    f"but it must begin with {chunk.valid.shape}, as batch.rewards does."
                )
        return extras

    return trajectory._replace(extras=trajectory.extras | map_chunks(prepare, trajectory, chunking.size(trajectory)))


def _apply_gradient(
    agent: Agent, model: BuiltModel, state: LearnerState, gradient: Gradient, context: Context
) -> tuple[LearnerState, jax.Array]:
    """The state after one update, and whether that was finite. If not, or without valid steps, the state stays."""
    trainable, parts, part_states = model.trainable(state.params), {}, {}
    optimizer, part_optimizers = _make_optimizers(agent, model, trainable, context)
    weights, optimizer_state = _step(optimizer, trainable["weights"], gradient.trainable["weights"], state.optimizer)
    for name, part in trainable["parts"].items():
        own_gradient, own_state = gradient.trainable["parts"][name], state.part_optimizers[name]
        parts[name], part_states[name] = _step(part_optimizers[name], part, own_gradient, own_state)

    updates, metrics = state.updates + 1, for_the_agent(gradient.metrics) | gradient.statistics
    params = model.constrain(model.with_trainable(state.params, {"weights": weights, "parts": parts}))
    params = agent.next_params(params, metrics, updates)
    _check_unchanged_shapes(agent, "next_params", params, state.params)
    agent_state = agent.next_state(state.agent, params, metrics, updates)
    _check_unchanged_shapes(agent, "next_state", agent_state, state.agent)
    params = _with_learned_state(agent, params, agent_state)
    proposed = LearnerState(params, agent_state, state.rewards, updates, state.key, optimizer_state, part_states)

    finite = _is_finite((model.trainable(params), agent_state, optimizer_state, part_states, gradient.metrics["loss"]))
    proposed = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), proposed, state)
    return jax.lax.cond(finite & (gradient.transitions > 0), lambda: proposed, lambda: state), finite


def _is_finite(tree: Tree) -> jax.Array:
    """Whether the sum of all numbers in the tree is finite. That is several times faster to find than whether each is.

    Small arrays are joined first, because a reduction for each is slow to compile and to run. XLA would split the
    joined array again, but for the barrier.
    """
    sums = [x.sum(dtype=jnp.float32) if jnp.size(x) >= _LARGE_ARRAY else x for x in jax.tree.leaves(tree)]
    return jnp.isfinite(jax.lax.optimization_barrier(ravel_pytree(sums)[0]).sum())


def _make_optimizers(
    agent: Agent, model: BuiltModel, trainable: dict[str, Tree], context: Context
) -> tuple[optax.GradientTransformation, dict[str, optax.GradientTransformation]]:
    """The network's optimiser, and one for each of the agent's own parts. They are made anew inside each update."""
    usual, chosen, periods = agent.make_optimizer(context), agent.part_optimizers(context), agent.update_periods()
    for method, names in (("part_optimizers", chosen.keys()), ("update_periods", periods.keys() - {"network"})):
        for name in names - model.own_parts.declared.keys():
            hint = suggestion(name, model.own_parts.declared)
            raise OribiError(f"{type(agent).__name__}.{method} names {name!r}, but own_parts does not.{hint}")

    def fitted(name: str, optimizer: optax.GradientTransformation, weights: Tree) -> optax.GradientTransformation:
        if not jax.tree.leaves(weights):  # The part is frozen.
            return optax.identity()
        return _periodically(optimizer, periods[name], context.updates) if name in periods else optimizer

    for_parts = {name: fitted(name, chosen.get(name, usual), part) for name, part in trainable["parts"].items()}
    return fitted("network", usual, trainable["weights"]), for_parts


def _periodically(optimizer: optax.GradientTransformation, period: int, updates: Array) -> optax.GradientTransformation:
    """An optimiser that acts in the last of every `period` updates. In the others, its state stays as it is too."""
    if not (isinstance(period, numbers.Integral) and period >= 1):
        raise OribiError(f"update_periods returned a period of {period!r}. Give whole numbers from 1.")

    def update(gradient: Tree, state: Tree, weights: Tree = None) -> tuple[Tree, Tree]:
        idle = jax.tree.map(jnp.zeros_like, gradient), state
        return optax.tree.where((updates + 1) % period == 0, optimizer.update(gradient, state, weights), idle)

    return optax.GradientTransformation(optimizer.init, update)


def _with_learned_state(agent: Agent, params: Tree, agent_state: Tree) -> Tree:
    """The parameters with the part of the agent's state that `act` reads, if it reads any."""
    return params | {LEARNED_STATE: agent.state_for_acting(agent_state)} if LEARNED_STATE in params else params


def _step(optimizer: optax.GradientTransformation, weights: Tree, gradient: Tree, state: Tree) -> tuple[Tree, Tree]:
    changes, state = optimizer.update(gradient, state, weights)
    return optax.apply_updates(weights, changes), state


def _check_unchanged_shapes(agent: Agent, method: str, new: Tree, old: Tree) -> None:
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        found, needed = describe_shapes(new)[:300], describe_shapes(old)[:300]
        raise OribiError(f"{type(agent).__name__}.{method} returned {found}, but it must keep the shapes {needed}.")


class InitialState(NamedTuple):
    """The function that makes a new run's state, from key data and any given parameters, and that state's shapes."""

    make: Callable[[Array, dict[ParamPath, Tree]], LearnerState]
    shapes: LearnerState


@reusable
def compile_initial_state(agent: Agent, model: BuiltModel) -> InitialState:
    """Traces the making of a new run's state, which is compiled on first use."""
    make = jax.jit(functools.partial(_initial_state, agent, model))
    return InitialState(make, jax.eval_shape(make, make_key(0), by_path(model.param_shapes)))


def _initial_state(agent: Agent, model: BuiltModel, key_data: Array, given: dict[ParamPath, Tree]) -> LearnerState:
    """The state of a new run, with new parameters wherever none are given."""
    params_key, key = jax.random.split(wrap_key(key_data))
    is_complete = given.keys() == by_path(model.param_shapes).keys()
    params = nest(given if is_complete else by_path(model.init(params_key)) | given)
    trainable = model.trainable(params)
    agent_state, updates = agent.initial_state(params), jnp.zeros((), jnp.int32)
    context = Context(jnp.zeros(()), jnp.zeros(()), key, updates=updates)
    optimizer, part_optimizers = _make_optimizers(agent, model, trainable, context)
    state = LearnerState(
        params=_with_learned_state(agent, params, agent_state),
        agent=agent_state,
        rewards=normalizer.initial_moments(),
        updates=updates,
        key=jax.random.key_data(key),
        optimizer=optimizer.init(trainable["weights"]),
        part_optimizers={name: part_optimizers[name].init(part) for name, part in trainable["parts"].items()},
    )
    # A weak type would become a strong one in the first update, and the second would then compile again.
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.result_type(x)), state)


def update_statistics(
    agent: Agent, model: BuiltModel, statistics: tuple[normalizer.Moments, Tree], unroll: Trajectory
) -> tuple[normalizer.Moments, Tree]:
    """`LearnerState.statistics` with every device's share of an unroll merged in.

    Each step must count once. So with replay, whose batches repeat steps, unrolls come here as they arrive.
    """
    rewards, observations = statistics
    return _observe_rewards(agent, rewards, unroll), _observe_observations(model, observations, unroll)


def _observe_rewards(agent: Agent, moments: normalizer.Moments, trajectory: Trajectory) -> normalizer.Moments:
    if not agent.normalize_rewards:
        return moments
    rewards = clipped_rewards(agent, trajectory)
    return _unless_overflowed(normalizer.update_moments(moments, rewards, trajectory.valid, sum_over_devices), moments)


def _observe_observations(model: BuiltModel, moments: Tree, trajectory: Trajectory) -> Tree:
    if not model.normalizer.active or NORMALIZER in model.frozen:
        return moments
    acted_on = jax.tree.map(lambda x: x[:-1], trajectory.steps.observation)
    updated = model.normalizer.update(moments, acted_on, trajectory.valid, sum_over_devices)
    return {name: _unless_overflowed(updated[name], moments[name]) for name in moments}


def _unless_overflowed(new: normalizer.Moments, old: normalizer.Moments) -> normalizer.Moments:
    """The new moments, or else the old: a finite value can have an infinite square, which would spoil them for good."""
    finite = jnp.isfinite(new["variance"]).all()
    return {name: jnp.where(finite, new[name], old[name]) for name in old}


def reward_scale(agent: Agent, moments: normalizer.Moments) -> jax.Array | float:
    """The factor on the rewards that the agent learns from. Until one has been seen, their size counts as 1."""
    normalizing = _NORMALIZED_REWARD_SIZE * jax.lax.rsqrt(_mean_square(moments)) if agent.normalize_rewards else 1.0
    return agent.reward_multiplier * normalizing


def plain_reward_scale(agent: Agent, moments: normalizer.Moments) -> float:
    """`reward_scale` as a Python number, for which nothing is compiled."""
    if not agent.normalize_rewards:
        return agent.reward_multiplier
    return agent.reward_multiplier * _NORMALIZED_REWARD_SIZE / float(_mean_square(jax.device_get(moments))) ** 0.5


def _mean_square(moments: normalizer.Moments) -> Array:
    """The rewards' mean square, or 1 while it is 0. It takes NumPy's arrays or JAX's."""
    mean_square = moments["variance"] + moments["mean"] ** 2
    return mean_square + _LEAST_SQUARE + (mean_square == 0)

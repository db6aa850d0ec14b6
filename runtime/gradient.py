"""Taking images through the network a few unrolls at a time: to stay in a CPU's cache, or in a GPU's memory.

The optimisers of a run: one for the network, and one for each of the agent's own parts.

All that the learner keeps on its devices.

Running statistics of rewards and observations. Give them each step once, as it comes from the envs.

Units that have stopped learning, told from the gradient, so that it works for any module and costs no pass.

The gradient of an agent's loss over all devices, as a pure function of one device's share of a minibatch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from oribi.agents import Agent, Context, Loss
from oribi.agents.agent import make_batch
from oribi.errors import OribiError, suggestion
from oribi.networks import normalizer
from oribi.networks import parts as places
from oribi.networks.built_model import BuiltModel
from oribi.networks.parts import NORMALIZER, Place
from oribi.runtime.component import make_key, wrap_key
from oribi.runtime.machine import Platform
from oribi.runtime.metrics import COUNT, Metrics, per_transition
from oribi.runtime.trajectories import map_unrolls
from oribi.types import Array, Trajectory, Tree, leaves

CPU_CHUNK_PIXELS = 64 * 84 * 84  # what a CPU can take through a convolution's gradient without leaving its cache
_MEMORY_FOR_ACTIVATIONS = 0.3  # of an accelerator's. Replay may take half.


class Chunking(NamedTuple):
    """The steps that a chunk should have. If that is a `limit` it gets no more, and else as near to it as it can."""

    steps: float = math.inf
    limit: bool = True

    def size(self, trajectory: Trajectory) -> int:
        """The unrolls in each chunk, which divide those of the trajectory."""
        ideal = self.steps / len(trajectory.steps.first)
        divisors = [n for n in range(1, trajectory.num_unrolls + 1) if trajectory.num_unrolls % n == 0]
        if self.limit:
            return max((n for n in divisors if n <= ideal), default=1)
        return min(divisors, key=lambda n: abs(math.log(n / ideal)))


def choose_chunking(platform: Platform, model: BuiltModel) -> Chunking:
    """Without images, a device takes its whole share at once."""
    images = [leaf for leaf in leaves(model.spec.observation) if leaf.role == "image"]
    if images and not platform.accelerated:
        pixels_per_step = sum(math.prod(sorted(leaf.shape)[-2:]) for leaf in images)  # by each one's two longest sides
        return Chunking(CPU_CHUNK_PIXELS / pixels_per_step, limit=False)
    if images and platform.device_memory:
        return Chunking(_MEMORY_FOR_ACTIVATIONS * platform.device_memory / _activation_bytes(model))
    return Chunking()


def _activation_bytes(model: BuiltModel) -> float:
    """What the gradient keeps of each step. It errs high, since XLA's fusions do without some of it."""
    rows = model.EXAMPLE_ROWS
    step, memory = model.spec.dummy_step(rows), model.initial_memory(rows)

    def backward_pass(params: Tree) -> Tree:
        return jax.vjp(lambda params: model.step(params, step, memory)[0].outputs, params)[1]

    kept = jax.tree.leaves(jax.eval_shape(backward_pass, model.param_shapes))
    return max(1, sum(x.size * x.dtype.itemsize for x in kept if x.shape[:1] == (rows,))) / rows


def chunk_starts(trajectory: Trajectory, size: int) -> jax.Array:
    """The index of each chunk's first unroll."""
    return jnp.arange(0, trajectory.num_unrolls, size)


def take_chunk(trajectory: Trajectory, start: jax.Array, size: int) -> Trajectory:
    """`size` unrolls from a `start` that may be traced."""
    return map_unrolls(lambda axis, x: jax.lax.dynamic_slice_in_dim(x, start, size, axis), trajectory)


def map_chunks(function: Callable[[Trajectory], Tree], trajectory: Trajectory, size: int) -> Tree:
    """Calls a function that returns arrays `[T, B, ...]` on one chunk after another, and joins the results."""
    results = jax.lax.map(lambda start: function(take_chunk(trajectory, start, size)), chunk_starts(trajectory, size))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], trajectory.num_unrolls, *x.shape[3:]), results)


Trainable = dict[str, Tree]  # as from `BuiltModel.trainable`
States = tuple[optax.OptState, dict[str, optax.OptState]]  # the network's, and the parts'


class Optimizers:
    """They are built anew inside each update."""

    def __init__(self, agent: Agent, model: BuiltModel, context: Context) -> None:
        self._usual, self._chosen = agent.make_optimizer(context), agent.part_optimizers(context)
        for name in self._chosen:
            if name not in model.own_parts.declared:
                hint = suggestion(name, model.own_parts.declared)
                raise OribiError(
                    f"{type(agent).__name__}.part_optimizers names {name!r}, but own_parts does not.{hint}"
                )

    def init(self, trainable: Trainable) -> States:
        """Their first states."""
        weights = trainable["weights"]
        parts = {name: self._for(part, name).init(part) for name, part in trainable["parts"].items()}
        return self._for(weights).init(weights), parts

    def update(self, trainable: Trainable, gradient: Trainable, states: States) -> tuple[Trainable, States]:
        """The weights and the states after one step."""
        network_state, part_states = states[0], dict(states[1])
        weights, network_state = self._step(trainable["weights"], gradient["weights"], network_state)
        parts = {}
        for name, part in trainable["parts"].items():
            parts[name], part_states[name] = self._step(part, gradient["parts"][name], part_states[name], name)
        return {"weights": weights, "parts": parts}, (network_state, part_states)

    def _step(self, weights: Tree, gradient: Tree, state: Tree, part: str | None = None) -> tuple[Tree, Tree]:
        changes, state = self._for(weights, part).update(gradient, state, weights)
        return optax.apply_updates(weights, changes), state

    def _for(self, weights: Tree, part: str | None = None) -> optax.GradientTransformation:
        if not jax.tree.leaves(weights):  # All of it is frozen.
            return optax.identity()
        return self._usual if part is None else self._chosen.get(part, self._usual)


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


_NORMALIZED_REWARD_SIZE = 0.1  # keeps values of order 1 to 10 at the usual discounts
_LEAST_SQUARE = 1e-12


def reward_scale(agent: Agent, moments: normalizer.Moments) -> jax.Array | float:
    """The factor on the rewards that the agent learns from. Until one has been seen, their size counts as 1."""
    if not agent.normalize_rewards:
        return 1.0
    mean_square = moments["variance"] + moments["mean"] ** 2
    return _NORMALIZED_REWARD_SIZE * jax.lax.rsqrt(jnp.where(mean_square > 0, mean_square + _LEAST_SQUARE, 1.0))


def plain_reward_scale(normalize_rewards: bool, moments: normalizer.Moments) -> float:
    """The same as a Python number, for which nothing is compiled."""
    if not normalize_rewards:
        return 1.0
    mean_square = float(moments["variance"]) + float(moments["mean"]) ** 2
    return _NORMALIZED_REWARD_SIZE / math.sqrt(mean_square + _LEAST_SQUARE if mean_square > 0 else 1.0)


def observe_rewards(agent: Agent, moments: normalizer.Moments, trajectory: Trajectory) -> normalizer.Moments:
    """The rewards' moments, with those of every device's trajectory merged in."""
    if not agent.normalize_rewards:
        return moments
    rewards = make_batch(agent, trajectory).rewards
    return _unless_overflowed(normalizer.update_moments(moments, rewards, trajectory.valid, sum_over_devices), moments)


def observe_observations(model: BuiltModel, moments: Tree, trajectory: Trajectory) -> Tree:
    """The normaliser's moments, with the observations of every device's trajectory merged in."""
    if not model.normalizer.active or NORMALIZER in model.frozen:
        return moments
    acted_on = jax.tree.map(lambda x: x[:-1], trajectory.steps.observation)
    updated = model.normalizer.update(moments, acted_on, trajectory.valid, sum_over_devices)
    return {name: _unless_overflowed(updated[name], moments[name]) for name in moments}


def _unless_overflowed(new: normalizer.Moments, old: normalizer.Moments) -> normalizer.Moments:
    """A finite value can have an infinite square, which would spoil the moments for good."""
    finite = jnp.isfinite(new["variance"]).all()
    return {name: jnp.where(finite, new[name], old[name]) for name in old}


_SMALLEST_LAYER = 32  # Smaller ones are mostly outputs, of which some may rightly get no gradient.
_DORMANT = 1e-3  # of the layer's mean


def dormant_units(gradient: Tree) -> dict[str, jax.Array]:
    """The share of units whose bias gets next to no gradient, as a metric. There is none without such layers."""
    layers = [biases for biases in _telling_biases(gradient) if biases.size >= _SMALLEST_LAYER]
    if not layers:
        return {}
    # On one long vector, because a reduction for each leaf is slow to compile.
    sizes = np.array([biases.size for biases in layers])
    layer_of_unit = np.repeat(np.arange(len(layers)), sizes)
    magnitudes = jnp.abs(jnp.concatenate([biases.ravel() for biases in layers]))
    means = jax.ops.segment_sum(magnitudes, layer_of_unit, len(layers), indices_are_sorted=True) / sizes
    return {"dormant_units": (magnitudes <= _DORMANT * means[layer_of_unit]).mean()}


def _telling_biases(gradient: Tree) -> list[jax.Array]:
    """A norm passes a gradient to every unit before it, so its biases stand in for those of a layer of its size."""
    biases, scales = (
        {
            path[:-1]: leaf
            for path, leaf in jax.tree.leaves_with_path(gradient)
            if jax.tree_util.keystr(path[-1:], simple=True) == name
        }
        for name in ("bias", "scale")
    )
    normalized = {(layer[:-1], scale.shape) for layer, scale in scales.items() if layer in biases}
    return [leaf for layer, leaf in biases.items() if layer in scales or (layer[:-1], leaf.shape) not in normalized]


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
        batch = make_batch(agent, take_chunk(trajectory, start, chunk_size), scale)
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
    gradient, (by_chunk, priorities) = jax.lax.scan(add_chunk, zeros, chunk_starts(trajectory, chunk_size))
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

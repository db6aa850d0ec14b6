"""A `Network` fitted to an env's spaces, with all that the runtime needs of it besides `unroll`."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from oribi.errors import OribiError
from oribi.networks import distribution, normalizer, torsos
from oribi.networks.heads import Head, with_log_std_in_range
from oribi.networks.memory import make_memory
from oribi.networks.model import Model, Outputs, Prediction
from oribi.networks.settings import Network
from oribi.networks.tower import Tower
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree, leaves

MOST_ENUMERATED_ACTIONS = 4096
_TRACED_ROWS = 7  # No layer is likely to have this size, so a module that mixes up its axes fails at once.


class BuiltModel(Model):
    """Building it traces every module, so a fault in one is raised here.

    Parameters are `{"weights": {tower: {part: ...}}, "normalizer": ...}`, and memory is `{tower: state}`. The towers
    are "shared", or "policy" and "value".
    """

    def __init__(self, network: Network, spec: Spec, outputs: Outputs) -> None:
        self.network, self.spec, self.outputs = network, spec, outputs
        num_outputs = _count_outputs(spec, outputs)
        self.head = _make_head(network, spec, num_outputs)
        self.normalizer = normalizer.ObservationNormalizer(
            spec, vectors=network.normalize_observations, images=network.normalize_images
        )
        # Modules hold no parameters, so towers that are built alike can be one object.
        memory = make_memory(network.memory, network.memory_size)
        self._tower = Tower(_make_torso(network, spec), memory, self.head, num_outputs)
        self._tower_names = ("policy", "value") if network.separate_value else ("shared",)
        self.param_shapes, self._memory_shapes = jax.eval_shape(lambda: self._create(_TRACED_ROWS, jax.random.key(0)))

    def init(self, key: jax.Array) -> Tree:
        """New parameters."""
        params, _ = self._create(1, key)
        return params

    def unroll(self, params: Tree, steps: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        chex.assert_rank(steps.first, 2)
        leading = steps.first.shape
        chex.assert_tree_shape_prefix([part for part in steps if part is not None], leading)
        rows = jax.tree.map(lambda x: jnp.asarray(x).reshape(steps.first.size, *x.shape[2:]), steps)
        observation, side_inputs = self._inputs(params["normalizer"], rows)
        towers = {
            name: self._tower.unroll(
                params["weights"].get(name, {}), observation, side_inputs, steps.first, memory[name]
            )
            for name in self._tower_names
        }
        outputs = towers[self._tower_names[0]].outputs.reshape(*leading, -1)
        value = towers[self._tower_names[-1]].value.reshape(leading)
        prediction = Prediction(outputs, value, steps.action_mask, self.spec, self.outputs)
        return prediction, {name: tower.memory for name, tower in towers.items()}

    def step(self, params: Tree, step: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        """Predicts for `[N]` steps. It is an unroll of length one, so that actor and learner cannot differ."""
        prediction, memory = self.unroll(params, jax.tree.map(lambda x: x[None], step), memory)
        return prediction[0], memory

    def blank_memory(self, rows: int) -> Tree:
        """Zeros of the memory's shape. They serve before a first step, which replaces them."""
        return jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), self._memory_shapes)

    def constrain(self, weights: Tree) -> Tree:
        """Brings weights that an update has taken out of their range back to its edge."""
        if self.network.head is not None:
            return weights
        return {name: tower | {"head": with_log_std_in_range(tower["head"])} for name, tower in weights.items()}

    def _create(self, rows: int, key: jax.Array) -> tuple[Tree, Tree]:
        """New parameters, and the memory of `rows` envs."""
        moments = self.normalizer.initial_moments()
        inputs = self._inputs(moments, jax.tree.map(jnp.asarray, self.spec.blank_step(rows)))
        weights, memory = {}, {}
        for name, tower_key in zip(self._tower_names, jax.random.split(key, len(self._tower_names)), strict=True):
            weights[name], memory[name] = self._tower.init(tower_key, *inputs)
        return {"weights": weights, "normalizer": moments}, memory

    def _inputs(self, moments: Tree, rows: TimeStep) -> tuple[Tree, list[jax.Array]]:
        """The torso's input, and what is appended to its features."""
        side_inputs = []
        if self.network.previous_action:
            side_inputs.append(distribution.action_features(self.spec, rows.previous_action))
        if self.network.previous_reward:
            side_inputs.append(torsos.signed_log(rows.reward)[:, None])
        side_inputs = [jnp.where(rows.first[:, None], 0.0, x) for x in side_inputs]
        return self.normalizer.standardize(moments, rows.observation), side_inputs


def _count_outputs(spec: Spec, outputs: Outputs) -> int:
    if outputs == "policy":
        return distribution.count_parameters(spec)
    count = math.prod(spec.choices)
    if spec.continuous_size or count > MOST_ENUMERATED_ACTIONS:
        found = "is continuous" if spec.continuous_size else f"has {count:,} combinations of choices"
        raise OribiError(
            f"Q-learning needs a value for every action, up to {MOST_ENUMERATED_ACTIONS:,}, but this env's action "
            f"{found}. Use IMPALA, A3C or PPO, which can act in this space."
        )
    return count


def _make_torso(network: Network, spec: Spec) -> nn.Module:
    if isinstance(network.torso, nn.Module):
        return network.torso
    wants_images = network.convolutions is not None or network.torso in ("nature", "deep")
    if wants_images and not any(torsos.is_convolved(leaf, network) for leaf in leaves(spec.observation)):
        raise OribiError("The network has convolutions, but the observation has no image. Use torso='auto'.")
    return torsos.Torso(spec, network)


def _make_head(network: Network, spec: Spec, num_outputs: int) -> nn.Module:
    if network.head is None:
        return Head(num_outputs, spec.continuous_size, network.head_dense, network.activation, network.initial_log_std)
    remedy = "It must take the number of outputs and return a flax.linen module."
    try:
        head = network.head(num_outputs)
    except TypeError as error:
        raise OribiError(f"head({num_outputs}) failed: {error}. {remedy}") from error
    if not isinstance(head, nn.Module):
        raise OribiError(f"head({num_outputs}) returned a {type(head).__name__}. {remedy}")
    return head

"""A `Network` fitted to an env's spaces, as pure functions of parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from oribi.errors import OribiError
from oribi.networks import distribution, normalizer, torsos
from oribi.networks.cells import Gru, Lstm
from oribi.networks.heads import Head
from oribi.networks.settings import Network
from oribi.networks.tower import Tower
from oribi.specs import Leaf, Spec
from oribi.steps import TimeStep
from oribi.trees import Tree, leaves, map_tree

Outputs = Literal["policy", "q", "dueling_q"]
MOST_ENUMERATED_ACTIONS = 4096


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What the network says about some steps. Index it as an array to take some of them."""

    outputs: jax.Array  # [..., n]
    value: jax.Array  # [...]
    action_mask: jax.Array | None
    _model: "Model"

    def __getitem__(self, index: int | slice) -> "Prediction":
        mask = None if self.action_mask is None else self.action_mask[index]
        return Prediction(self.outputs[index], self.value[index], mask, self._model)

    @property
    def policy(self) -> distribution.ActionDistribution:
        """For agents whose outputs are "policy". It honours the action mask."""
        return distribution.ActionDistribution(self._model._spec, self.outputs, self.action_mask)

    @property
    def q_values(self) -> jax.Array:
        """`[..., actions]`, for agents whose outputs are "q" or "dueling_q". Illegal actions are at -1e9."""
        legal, q = self._legal, self.outputs
        if self._model._outputs == "dueling_q":
            q = self.value[..., None] + q - q.mean(-1, keepdims=True, where=legal)
        return jnp.where(legal, q, distribution.ILLEGAL)

    def action_index(self, action: jax.Array) -> jax.Array:
        """Where each action stands in `q_values`."""
        choices = jnp.unstack(action.astype(jnp.int32), axis=-1)
        return jnp.ravel_multi_index(choices, self._model._spec.choices, mode="clip")

    def epsilon_greedy(self, key: jax.Array, epsilon: jax.Array | float) -> jax.Array:
        """The action of highest Q or, with probability `epsilon`, any legal one."""
        noise = jax.random.uniform(key, (*self.value.shape, self.outputs.shape[-1] + 1))
        any_legal = jnp.where(self._legal, noise[..., 1:], -1).argmax(-1)
        index = jnp.where(noise[..., 0] < epsilon, any_legal, self.q_values.argmax(-1))
        return jnp.stack(jnp.unravel_index(index, self._model._spec.choices), axis=-1).astype(jnp.float32)

    @property
    def _legal(self) -> jax.Array:
        if self.action_mask is None:
            return jnp.ones(self.outputs.shape, bool)
        return distribution.legal_combinations(self._model._spec, self.action_mask)


class Model:
    """Oribi builds this and hands it to the agent. `params` holds the weights and the normaliser's statistics."""

    def __init__(self, network: Network, spec: Spec, outputs: Outputs) -> None:
        self._network, self._spec, self._outputs = network, spec, outputs
        count = _count_outputs(spec, outputs)
        wants_images = network.convolutions is not None or network.torso in ("nature", "deep")
        if wants_images and not any(torsos.is_convolved(leaf, network) for leaf in leaves(spec.observation)):
            raise OribiError("The network has convolutions, but the observation has no image. Use torso='auto'.")
        torso = network.torso if isinstance(network.torso, nn.Module) else torsos.Torso(spec, network)
        cell: nn.Module | None = None
        if network.memory != "none":
            named = isinstance(network.memory, str)
            cell = {"lstm": Lstm, "gru": Gru}[network.memory](network.memory_size) if named else network.memory  # type: ignore[index,assignment]
        head = _make_head(network, spec, count)
        names = ("policy", "value") if network.separate_value else ("shared",)
        self._towers = {name: Tower(torso, cell, head, count) for name in names}
        self._normalized = {
            str(index): leaf
            for index, leaf in enumerate(leaves(spec.observation))
            if (network.normalize_observations and leaf.role == "vector" and leaf.encoded_dtype == np.float32)
            or (network.normalize_images and leaf.role == "image")
        }
        # An odd number of rows that no layer is likely to have shows up a module that mixes axes.
        self._shapes = jax.eval_shape(functools.partial(self._init, rows=7), jax.random.key(0))

    def unroll(self, params: Tree, steps: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        """Predicts for `[T, B]` steps from the memory before them, and returns the memory after them too."""
        chex.assert_rank(steps.first, 2)
        chex.assert_tree_shape_prefix([part for part in steps if part is not None], steps.first.shape)
        rows = jax.tree.map(lambda x: jnp.asarray(x).reshape(steps.first.size, *x.shape[2:]), steps)
        observation, side_inputs = self._inputs(params["normalizer"], rows)
        results = [
            tower.unroll(params["weights"].get(name, {}), observation, side_inputs, steps.first, memory[name])
            for name, tower in self._towers.items()
        ]
        outputs, value = results[0][0].reshape(*steps.first.shape, -1), results[-1][1].reshape(steps.first.shape)
        memory = {name: result[2] for name, result in zip(self._towers, results, strict=True)}
        return Prediction(outputs, value, steps.action_mask, self), memory

    def _step(self, params: Tree, step: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        """The one way to act: an unroll of length one, so that actor and learner cannot differ."""
        prediction, memory = self.unroll(params, jax.tree.map(lambda x: x[None], step), memory)
        return prediction[0], memory

    def _init(self, key: jax.Array, rows: int = 1) -> Tree:
        moments = {name: normalizer.initial_moments(leaf.shape) for name, leaf in self._normalized.items()}
        inputs = self._inputs(moments, jax.tree.map(jnp.asarray, self._spec.blank_step(rows)))
        keys = jax.random.split(key, len(self._towers))
        weights = {name: tower.init(k, *inputs) for k, (name, tower) in zip(keys, self._towers.items(), strict=True)}
        return {"weights": weights, "normalizer": moments}

    def _initial_memory(self, rows: int) -> Tree:
        return {name: tower.initial_memory(rows) for name, tower in self._towers.items()}

    def _blank_memory(self, rows: int) -> Tree:
        """Zeros of the memory's shape. They serve before a first step, which replaces them."""
        shapes = jax.eval_shape(lambda: self._initial_memory(rows))
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    def _updated_normalizer(
        self, params: Tree, observation: Tree, included: jax.Array, total: Callable[[jax.Array], jax.Array]
    ) -> Tree:
        """`observation` and `included` are `[T, B, ...]`. Images are costly and alike, so one in each unroll serves."""
        updated = {}
        for name, leaf in self._normalized.items():
            times = slice(1 if leaf.role == "image" else None)
            values = leaves(observation)[int(name)][times]
            updated[name] = normalizer.update_moments(params["normalizer"][name], values, included[times], total)
        return updated

    def _inputs(self, moments: Tree, rows: TimeStep) -> tuple[Tree, list[jax.Array]]:
        moments_of = {leaf: moments[name] for name, leaf in self._normalized.items()}

        def standardize(leaf: Leaf, x: jax.Array) -> jax.Array:
            if leaf not in moments_of:
                return x
            if leaf.role == "image":
                return normalizer.standardize_images(
                    moments_of[leaf], x, float(leaf.high.max()) - float(leaf.low.min())
                )
            return normalizer.standardize(moments_of[leaf], x)

        observation = map_tree(standardize, self._spec.observation, rows.observation)
        side_inputs = []
        if self._network.previous_action:
            side_inputs.append(distribution.action_features(self._spec, rows.previous_action))
        if self._network.previous_reward:
            side_inputs.append(torsos.signed_log(rows.reward)[:, None])
        return observation, [jnp.where(rows.first[:, None], 0.0, x) for x in side_inputs]


def _count_outputs(spec: Spec, outputs: Outputs) -> int:
    if outputs == "policy":
        return sum(spec.choices) + 2 * spec.continuous_size
    count = math.prod(spec.choices)
    if spec.continuous_size or count > MOST_ENUMERATED_ACTIONS:
        found = "is continuous" if spec.continuous_size else f"has {count:,} combinations of choices"
        raise OribiError(
            f"Q-learning needs a value for every action, up to {MOST_ENUMERATED_ACTIONS:,}, but this env's action "
            f"{found}. Use IMPALA, A3C or PPO, which can act in this space."
        )
    return count


def _make_head(network: Network, spec: Spec, count: int) -> nn.Module:
    if network.head is None:
        return Head(count, spec.continuous_size, network.head_dense, network.activation, network.initial_log_std)
    remedy = "It must take the number of outputs and return a flax.linen module."
    try:
        head = network.head(count)
    except TypeError as error:
        raise OribiError(f"head({count}) failed: {error}. {remedy}") from error
    if not isinstance(head, nn.Module):
        raise OribiError(f"head({count}) returned a {type(head).__name__}. {remedy}")
    return head

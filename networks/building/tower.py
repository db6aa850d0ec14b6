"""One torso, memory and head in a row."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.errors import OribiError
from oribi.networks import distribution, torsos
from oribi.networks.building.bridge import as_linen
from oribi.networks.building.part import Part, describe_shapes
from oribi.networks.heads import Head
from oribi.networks.memory import make_memory
from oribi.networks.memory.interface import TowerMemory
from oribi.networks.needs import Q_OUTPUTS, Outputs
from oribi.networks.settings import Network
from oribi.specs import Spec
from oribi.trees import Tree, leaves

MOST_ENUMERATED_ACTIONS = 4096


class TowerOutput(NamedTuple):
    """What a tower makes of `[T, B]` steps."""

    torso_features: jax.Array  # [T * B, n]
    features: jax.Array  # [T * B, n], from the memory
    outputs: jax.Array  # [T * B, n]
    value: jax.Array  # [T * B]
    memory: Tree  # [B, ...], after the last step


class Tower:
    """The torso and the head see all steps at once, as rows. Only the memory sees them as sequences."""

    def __init__(self, torso: nn.Module, memory: TowerMemory, head: nn.Module, num_outputs: int) -> None:
        self._torso, self._memory, self._head = Part("torso", torso), memory, Part("head", head)
        self._num_outputs = num_outputs
        self.parts = (self._torso, *memory.parts, self._head)
        self.head = self._head.module

    def init(self, key: jax.Array, observation: Tree, side_inputs: list[jax.Array]) -> tuple[Tree, Tree, jax.Array]:
        """New weights for inputs `[N, ...]`, the memory's state and the features. Each part's result is checked."""
        torso_key, *memory_keys, head_key = jax.random.split(key, 2 + len(self._memory.parts))
        weights = self._torso.init(torso_key, observation)
        features = self._features(weights, observation, side_inputs)
        memory_weights, state = self._memory.init(memory_keys, features)
        weights |= memory_weights
        features, _ = self._remember(weights, features, jnp.ones((1, len(features)), bool), state)
        weights |= self._head.init(head_key, features)
        self._outputs_and_value(weights, features)
        return weights, state, features

    def unroll(
        self, weights: Tree, observation: Tree, side_inputs: list[jax.Array], first: jax.Array, state: Tree
    ) -> TowerOutput:
        """`observation` and `side_inputs` have `T * B` rows, `first` is `[T, B]` and `state` is `[B, ...]`."""
        torso_features = self._features(weights, observation, side_inputs)
        features, state = self._remember(weights, torso_features, first, state)
        return TowerOutput(torso_features, features, *self._outputs_and_value(weights, features), state)

    def _features(self, weights: Tree, observation: Tree, side_inputs: list[jax.Array]) -> jax.Array:
        features = self._torso.apply(weights, observation)
        rows = len(jax.tree.leaves(observation)[0])
        if not isinstance(features, jax.Array) or features.shape[:1] != (rows,) or not features.size:
            raise self._torso.refusal(
                f"returned {describe_shapes(features)} for {rows} rows. Return one array [{rows}, n]."
            )
        return jnp.concatenate([features.reshape(rows, -1).astype(jnp.float32), *side_inputs], axis=-1)

    def _remember(self, weights: Tree, features: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        sequences, state = self._memory.unroll(weights, features.reshape(*first.shape, -1), first, state)
        return sequences.reshape(first.size, -1), state

    def _outputs_and_value(self, weights: Tree, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = self._head.apply(weights, features)
        rows, count = len(features), self._num_outputs
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and all(isinstance(x, jax.Array) for x in result)):
            raise self._head.refusal(f"returned {describe_shapes(result)}. Return (outputs [N, {count}], value [N]).")
        outputs, value = result
        if outputs.shape != (rows, count):
            raise self._head.refusal(
                f"returned outputs of shape {outputs.shape}, but ({rows}, {count}) is needed. Use the number it is "
                "called with: a policy has a logit for each choice, and a mean and a log deviation for each Box value."
            )
        if value.shape not in ((rows,), (rows, 1)):
            raise self._head.refusal(
                f"returned a value of shape {value.shape} for N = {rows} rows, but ({rows},) or ({rows}, 1) is needed."
            )
        return outputs.astype(jnp.float32), value.reshape(rows).astype(jnp.float32)


def make_tower(network: Network, spec: Spec, outputs: Outputs, width: int) -> Tower:
    """The tower that the settings describe, with `width` times the outputs that such spaces take."""
    num_outputs = _count_outputs(spec, outputs) * width
    head = _make_head(network, spec, outputs, num_outputs)
    return Tower(_make_torso(network, spec), make_memory(dict(network)), head, num_outputs)


def _count_outputs(spec: Spec, outputs: Outputs) -> int:
    if outputs not in Q_OUTPUTS:
        return distribution.count_parameters(spec)
    count = math.prod(spec.choices)
    if spec.continuous_size or count > MOST_ENUMERATED_ACTIONS:
        found = "is continuous" if spec.continuous_size else f"has {count:,} combinations of choices"
        raise OribiError(
            f"Q-learning needs a value for every action, up to {MOST_ENUMERATED_ACTIONS:,}, but this env's action "
            f"{found}. Use IMPALA, A3C or PPO, which can act in this space{'' if spec.choices else ', or SAC'}."
        )
    return count


def _make_torso(network: Network, spec: Spec) -> nn.Module:
    if isinstance(network.torso, nn.Module):
        return network.torso
    wants_images = network.convolutions is not None or network.torso in ("nature", "deep")
    if wants_images and not any(torsos.is_convolved(leaf, network) for leaf in leaves(spec.observation)):
        raise OribiError("The network has convolutions, but the observation has no image. Use torso='auto'.")
    return torsos.Torso(spec, network)


def _make_head(network: Network, spec: Spec, outputs: Outputs, num_outputs: int) -> nn.Module:
    if network.head is None:
        num_log_stds = spec.continuous_size if outputs == "policy" else 0  # A squashed policy's follow the state.
        return Head(num_outputs, num_log_stds, network.head_dense, network.activation, network.initial_log_std)
    remedy = "It must take the number of outputs and return a flax.linen module."
    try:
        head = as_linen(network.head(num_outputs))
    except TypeError as error:
        raise OribiError(f"head({num_outputs}) failed: {error}. {remedy}") from error
    if not isinstance(head, nn.Module):
        raise OribiError(f"head({num_outputs}) returned a {type(head).__name__}. {remedy}")
    return head

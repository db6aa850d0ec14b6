"""One torso, memory and head in a row."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.networks.memory.interface import Memory
from oribi.networks.part import Part, describe_shapes
from oribi.trees import Tree


class TowerOutput(NamedTuple):
    """What a tower makes of `[T, B]` steps."""

    outputs: jax.Array  # [T * B, n]
    value: jax.Array  # [T * B]
    memory: Tree  # [B, ...], after the last step


class Tower:
    """The torso and the head see all steps at once, as rows. Only the memory sees them as sequences."""

    def __init__(self, torso: nn.Module, memory: Memory, head: nn.Module, num_outputs: int) -> None:
        self._torso, self._memory, self._head = Part("torso", torso), memory, Part("head", head)
        self._num_outputs = num_outputs

    def init(self, key: jax.Array, observation: Tree, side_inputs: list[jax.Array]) -> tuple[Tree, Tree]:
        """New weights for inputs `[N, ...]`, and a state of the memory for them. Each part's result is checked."""
        torso_key, *memory_keys, head_key = jax.random.split(key, 2 + len(self._memory.parts))
        weights = self._torso.init(torso_key, observation)
        features = self._features(weights, observation, side_inputs)
        memory_weights, state = self._memory.init(memory_keys, features)
        weights |= memory_weights
        features, _ = self._remember(weights, features, jnp.ones((1, len(features)), bool), state)
        weights |= self._head.init(head_key, features)
        self._outputs_and_value(weights, features)
        return weights, state

    def unroll(
        self, weights: Tree, observation: Tree, side_inputs: list[jax.Array], first: jax.Array, state: Tree
    ) -> TowerOutput:
        """`observation` and `side_inputs` have `T * B` rows, `first` is `[T, B]` and `state` is `[B, ...]`."""
        features = self._features(weights, observation, side_inputs)
        features, state = self._remember(weights, features, first, state)
        return TowerOutput(*self._outputs_and_value(weights, features), state)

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

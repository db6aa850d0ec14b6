"""The network as an agent sees it."""

import abc
import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from oribi.networks import distribution
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree

Outputs = Literal["policy", "q", "dueling_q"]


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What the network says about some steps. Their axes, written `...`, are `[N]` in acting and `[T, B]` in a loss.

    Attributes:
        outputs: `[..., n]`, the head's raw outputs.
        value: `[...]`.
        action_mask: `[..., choices]`, the legal choices of all discrete parts side by side, or None.
    """

    outputs: jax.Array
    value: jax.Array
    action_mask: jax.Array | None
    _spec: Spec
    _meaning: Outputs

    def __getitem__(self, index: int | slice) -> "Prediction":
        """The prediction for some of the steps, indexed along their first axis."""
        mask = None if self.action_mask is None else self.action_mask[index]
        return dataclasses.replace(self, outputs=self.outputs[index], value=self.value[index], action_mask=mask)

    @property
    def policy(self) -> distribution.ActionDistribution:
        """The distribution over legal actions, for agents whose outputs are "policy"."""
        return distribution.ActionDistribution(self._spec, self.outputs, self.action_mask)

    @property
    def q_values(self) -> jax.Array:
        """`[..., actions]`, for agents whose outputs are "q" or "dueling_q". Illegal actions are at -1e9."""
        legal, q = self._legal, self.outputs
        if self._meaning == "dueling_q":
            q = self.value[..., None] + q - q.mean(-1, keepdims=True, where=legal)
        return jnp.where(legal, q, distribution.ILLEGAL)

    def action_index(self, action: jax.Array) -> jax.Array:
        """Where each action stands in `q_values`.

        Args:
            action: `[..., A]`, a choice for each discrete part.

        Returns:
            `[...]` integers.
        """
        choices = jnp.unstack(action.astype(jnp.int32), axis=-1)
        return jnp.ravel_multi_index(choices, self._spec.choices, mode="clip")

    def epsilon_greedy(self, key: jax.Array, epsilon: jax.Array | float) -> jax.Array:
        """The action of highest Q or, with probability `epsilon`, any legal one.

        Args:
            key: a random key.
            epsilon: a scalar, or `[...]`.

        Returns:
            Actions `[..., A]`.
        """
        noise = jax.random.uniform(key, (*self.value.shape, 1 + self.outputs.shape[-1]))
        coin, lots = noise[..., 0], noise[..., 1:]
        any_legal = jnp.where(self._legal, lots, -1).argmax(-1)
        index = jnp.where(coin < epsilon, any_legal, self.q_values.argmax(-1))
        return jnp.stack(jnp.unravel_index(index, self._spec.choices), axis=-1).astype(jnp.float32)

    @property
    def _legal(self) -> jax.Array:
        if self.action_mask is None:
            return jnp.ones(self.outputs.shape, bool)
        return distribution.legal_combinations(self._spec, self.action_mask)


class Model(abc.ABC):
    """The run's network, as a pure function of its parameters. Oribi builds it and hands it to the agent."""

    @abc.abstractmethod
    def unroll(self, params: Tree, steps: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        """Predicts for a sequence of steps. The memory starts afresh wherever `steps.first` is true.

        Args:
            params: the weights and the normaliser's statistics.
            steps: `[T, B, ...]`.
            memory: `[B, ...]`, the state before the first step.

        Returns:
            The prediction `[T, B, ...]`, and the memory after the last step.
        """

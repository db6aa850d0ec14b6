"""What the network says about some steps."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from oribi.errors import OribiError
from oribi.networks import distribution
from oribi.networks.needs import Outputs
from oribi.specs import Spec
from oribi.trees import Tree

_EVALUATION_EPSILON = 0.001  # as in the R2D2 paper
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prediction:
    """The steps' axes, written `...`, are `[N]` in acting and `[T, B]` in a loss.

    Attributes:
        outputs: `[..., n]`, the head's raw outputs.
        value: `[...]`.
        action_mask: `[..., choices]`, the legal choices of all discrete parts side by side, or None.
        observation: `[..., shape]` at each leaf, as the torso got it: normalised where the network says so.
        torso_features: `[..., n]`, from the torso, with any previous action and reward appended.
        features: `[..., n]`, from the memory, which the head reads. Without a memory, they are the torso's.
        value_features: `[..., n]`, what the value is read from. They differ only with `separate_value`.
        further_outputs: `[..., size]` for each that the agent's `Needs` names.
        task: `[...]`, the index of each step's task. It is 0 in a run of one task.
        parts: the agent's own parts at the same parameters, as from `Model.parts`.
        separate_value: whether the value has a torso and a memory of its own.
    """

    outputs: jax.Array
    value: jax.Array
    action_mask: jax.Array | None
    observation: Tree
    torso_features: jax.Array
    features: jax.Array
    value_features: jax.Array
    further_outputs: dict[str, jax.Array]
    task: jax.Array
    parts: dict[str, Any]
    separate_value: bool = dataclasses.field(metadata=_STATIC)
    _spec: Spec = dataclasses.field(metadata=_STATIC)
    _meaning: Outputs = dataclasses.field(metadata=_STATIC)
    _width: int = dataclasses.field(metadata=_STATIC)
    _evaluation: distribution.EvaluationMode | None = dataclasses.field(default=None, metadata=_STATIC)
    _noise: jax.Array | None = None  # standard normal numbers, which an exported policy draws from in place of a key

    def __getitem__(self, index: int | slice) -> Self:
        """The prediction for some of the steps, indexed along their first axis."""
        by_step = {name: getattr(self, name) for name in _BY_STEP}
        return dataclasses.replace(self, **jax.tree.map(lambda x: x[index], by_step))

    @property
    def policy(self) -> distribution.ActionDistribution:
        """The distribution over legal actions, for agents whose outputs are "policy" or "squashed_policy"."""
        squashed = self._meaning == "squashed_policy"
        kind = distribution.SquashedDistribution if squashed else distribution.ActionDistribution
        return kind(self._spec, self.outputs, self._mask, self._evaluation, self._noise)

    @property
    def q_values(self) -> jax.Array:
        """`[..., actions]`, for agents whose outputs are "q" or "dueling_q". Illegal actions are at -1e9."""
        return self.wide_q_values.mean(-1)

    @property
    def wide_q_values(self) -> jax.Array:
        """`[..., actions, width]`, whose means are `q_values`. The agent's `Needs` give the width."""
        legal, q = self._legal[..., None], self.outputs.reshape(*self.value.shape, -1, self._width)
        if self._meaning == "dueling_q":  # The mean is over the width too, or no spread could be left.
            q = self.value[..., None, None] + q - q.mean((-2, -1), keepdims=True, where=legal)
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

    def epsilon_greedy(self, key: jax.Array, epsilon: jax.Array | float, scores: jax.Array | None = None) -> jax.Array:
        """The legal action of highest Q or, with probability `epsilon`, any legal one.

        Args:
            key: a random key.
            epsilon: a scalar, or `[...]`. A saved policy uses 0.001 in its place, or 0 if it is greedy.
            scores: `[..., actions]`, to choose by in place of `q_values`.

        Returns:
            Actions `[..., A]`.
        """
        legal, evaluation = self._legal, self._evaluation
        index = (self.q_values if scores is None else jnp.where(legal, scores, -jnp.inf)).argmax(-1)
        if not (evaluation and evaluation.greedy):
            # One uniform number decides whether to explore, and one for each action decides which to take then.
            if evaluation and self._noise is not None and evaluation.noise_can_replace(key, self._noise):
                uniform = distribution.uniform_from_normal(self._noise)
            else:
                uniform = jax.random.uniform(key, (*self.value.shape, 1 + legal.shape[-1]))
            explores = uniform[..., 0] < (_EVALUATION_EPSILON if evaluation else epsilon)
            index = jnp.where(explores, jnp.where(legal, uniform[..., 1:], -1).argmax(-1), index)
        action = jnp.stack(jnp.unravel_index(index, self._spec.choices), axis=-1).astype(jnp.float32)
        if evaluation:
            evaluation.draws.append((action, (self.outputs, self.value, self.action_mask, scores)))
        return action

    @property
    def _mask(self) -> jax.Array | None:
        if self.action_mask is None and self._spec.mask_source:
            raise OribiError(
                "This policy was trained with a mask, and its distribution and Q-values depend on it. "
                "Pass action_mask to apply, or action_mask=True to count every action as legal."
            )
        return self.action_mask

    @property
    def _legal(self) -> jax.Array:
        if self._mask is None:
            return jnp.ones((*self.value.shape, self.outputs.shape[-1] // self._width), bool)
        return distribution.legal_combinations(self._spec, self._mask)


def in_evaluation_mode(
    prediction: Prediction, mode: distribution.EvaluationMode, noise: jax.Array | None
) -> Prediction:
    """The prediction as a saved policy's `act` gets it."""
    return dataclasses.replace(prediction, _evaluation=mode, _noise=noise)


_BY_STEP = [field.name for field in dataclasses.fields(Prediction) if not field.metadata and field.name != "parts"]

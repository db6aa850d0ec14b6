"""What an agent sees of the env before its network is built, and what it may ask of that network.

What the network says about some steps.

The network as an agent sees it.
"""

import abc
import dataclasses
import numbers
from typing import Any, Literal, Self, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.errors import OribiError, suggestion
from oribi.networks import distributions as distribution
from oribi.networks.settings import Network
from oribi.specs import Spec
from oribi.types import TimeStep, Tree, leaves, map_tree

Outputs = Literal["policy", "squashed_policy", "q", "dueling_q"]
Q_OUTPUTS = ("q", "dueling_q")


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The env's spaces, as the network meets them. Oribi makes this.

    Attributes:
        observation: the observation's nest, with the `shape` and `dtype` of one step at each leaf.
        is_vector: whether every leaf of the observation is a vector of floats.
        choices: the number of choices in each discrete part of the action.
        continuous_size: the number of continuous values in the action.
        is_bounded: whether each of those has finite bounds, for which -1 and 1 then stand.
        num_tasks: how many tasks the run trains on.
    """

    observation: Tree
    is_vector: bool
    choices: tuple[int, ...]
    continuous_size: int
    is_bounded: bool
    num_tasks: int

    @property
    def action_size(self) -> int:
        """`A`, the numbers in an action."""
        return len(self.choices) + self.continuous_size


def spaces_of(spec: Spec) -> Spaces:
    """What an agent is shown of a spec."""
    boxes = [leaf for leaf in leaves(spec.action) if leaf.kind == "box"]
    return Spaces(
        observation=map_tree(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.encoded_dtype), spec.observation),
        is_vector=all(leaf.role == "vector" and leaf.encoded_dtype.kind == "f" for leaf in leaves(spec.observation)),
        choices=spec.choices,
        continuous_size=spec.continuous_size,
        is_bounded=all(leaf.bounded.all() for leaf in boxes),
        num_tasks=len(spec.tasks) or 1,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What an agent asks of its network.

    Attributes:
        settings: values of `Network` that it requires. They replace the preset's, and a user's others are refused.
        width: outputs for each action of a Q-network, such as quantiles. `prediction.wide_q_values` has them.
        further_outputs: sizes by name. Each is a branch beside the value, in `prediction.further_outputs`.
    """

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    width: int = 1
    further_outputs: dict[str, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, size in {"width": self.width, **self.further_outputs}.items():
            if not (isinstance(name, str) and isinstance(size, numbers.Integral) and size >= 1):
                raise OribiError(f"Needs has a size of {size!r} for {name!r}. Give a name and a whole number from 1.")


class Module:
    """A Flax module of the agent's own, with examples of its inputs.

    Attributes:
        module: the Flax module.
        inputs: the examples. Only their shapes and types count.
    """

    def __init__(self, module: nn.Module, *inputs: Tree) -> None:
        """Declares it.

        Args:
            module: a Flax module.
            *inputs: what it is called with, such as `model.example.features`.
        """
        self.module, self.inputs = module, inputs


def check_outputs(outputs: Any, needs: Needs) -> None:
    """Raises unless the two describe outputs that exist."""
    known = get_args(Outputs)
    if not (isinstance(outputs, str) and outputs in known):
        hint = suggestion(outputs, known) if isinstance(outputs, str) else ""
        raise OribiError(f"outputs() returned {outputs!r}.{hint} Return one of {', '.join(map(repr, known))}.")
    if needs.width > 1 and outputs not in Q_OUTPUTS:
        raise OribiError("Needs(width=...) widens Q-values alone. Ask for further_outputs beside a policy.")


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


class Model(abc.ABC):
    """The run's network, as a pure function of its parameters. Oribi builds it and hands it to the agent.

    Attributes:
        spaces: those of the env.
        network: the settings that it was built from, with none left out.
        example: a prediction of zeros for some steps `[N]`, which shows its shapes to `Agent.own_parts`.
    """

    spaces: Spaces
    network: Network
    example: Prediction

    @abc.abstractmethod
    def unroll(self, params: Tree, steps: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        """Predicts for a sequence of steps. The memory starts afresh wherever `steps.first` is true.

        Args:
            params: the weights, the normaliser's statistics and the agent's own parts.
            steps: `[T, B, ...]`.
            memory: `[B, ...]`, the state before the first step.

        Returns:
            The prediction `[T, B, ...]`, and the memory after the last step.
        """

    @abc.abstractmethod
    def parts(self, params: Tree) -> dict[str, Any]:
        """The agent's own parts by name: a function for each `Module`, and the arrays for each plain parameter.

        Args:
            params: as for `unroll`. Only its "parts" are read.
        """

    @abc.abstractmethod
    def stop_gradient(self, params: Tree, *names: str) -> Tree:
        """The same parameters, with no gradient into the weights of some parts. It still flows through them.

        Args:
            params: as for `unroll`.
            *names: "torso", "memory", "head" or those of the agent's own parts. With `separate_value`, also "policy"
                and "value" for a whole side, or "value.torso" and the like.
        """

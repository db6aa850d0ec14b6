"""What an agent sees of the env before its network is built, and what it may ask of that network."""

import dataclasses
import numbers
from typing import Any, Literal, get_args

import flax.linen as nn
import jax

from oribi.errors import OribiError, suggestion
from oribi.specs import Spec
from oribi.trees import Tree, leaves, map_tree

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

"""A Flax module in its role in the network. A fault in it is reported in terms of that module."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from typing import Any

import flax
import flax.linen as nn
import jax

from oribi.errors import OribiError
from oribi.trees import Tree


@dataclasses.dataclass(frozen=True)
class Part:
    """`role` names the module in messages, and its weights among those of the tower."""

    role: str
    module: nn.Module

    def init(self, key: jax.Array, *inputs: Tree) -> dict[str, Tree]:
        """New weights for such inputs, as `{role: weights}`."""
        with self.blaming(inputs):
            variables = dict(self.module.init(key, *inputs))
        weights = variables.pop("params", {})
        if variables:
            raise self.refusal(
                f"keeps {' and '.join(variables)} beside its parameters, so actor and learner would disagree. "
                "Use nn.LayerNorm or nn.GroupNorm instead of nn.BatchNorm, and keep state in the memory."
            )
        return {self.role: weights}

    def apply(self, weights: dict[str, Tree], *inputs: Tree) -> Any:
        """Calls the module with its own entry of the tower's `weights`."""
        with self.blaming(inputs):
            return self.module.apply({"params": weights.get(self.role, {})}, *inputs)

    def refusal(self, cause: str) -> OribiError:
        """An error whose sentence has the module as its subject."""
        return OribiError(f"The {self.role} {type(self.module).__name__} {cause}")

    @contextlib.contextmanager
    def blaming(self, call: str | tuple[Tree, ...]) -> Iterator[None]:
        """Turns any error into a refusal. `call` is the module's inputs, or the name of what was called."""
        try:
            yield
        except flax.errors.InvalidRngError:
            raise self.refusal(
                "draws random numbers, as dropout does, so actor and learner would disagree. "
                "Remove the dropout or give it deterministic=True."
            ) from None
        except Exception as error:
            below_oribi = traceback.extract_tb(error.__traceback__)[2:]  # The first two are this and its caller.
            users = [frame for frame in below_oribi if "site-packages" not in frame.filename]
            place = f" at {users[-1].filename}:{users[-1].lineno}" if users else ""
            called = call if isinstance(call, str) else ", ".join(map(describe_shapes, call))
            raise self.refusal(f"failed on {called}{place}: {type(error).__name__}: {error}") from error


def describe_shapes(tree: Tree) -> str:
    """The nest with each array replaced by its shape, and anything else by its type."""
    return str(jax.tree.map(lambda x: list(x.shape) if hasattr(x, "shape") else type(x).__name__, tree))

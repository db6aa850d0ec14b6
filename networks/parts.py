"""Flax NNX modules as linen modules.

A Flax module in its role in the network. A fault in it is reported in terms of that module.

Where each part's weights lie in a model's parameters, and what users call those parts.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import flax
import flax.linen as nn
import jax

from oribi.errors import OribiError, suggestion
from oribi.types import Tree


def as_linen(module: Any) -> Any:
    """An NNX module behind Flax's bridge, which starts from the weights that it has. Anything else stays as it is."""
    nnx = sys.modules.get("flax.nnx")  # It is slow to import, and whoever has such a module has done so.
    if nnx is None or not isinstance(module, nnx.Module):
        return module
    snapshot = nnx.clone(module)
    return nnx.bridge.ToLinen(lambda: nnx.clone(snapshot), skip_rng=True)


def brings_weights(module: Any) -> bool:
    """Whether it starts from weights of its own: it is bound to variables, or comes from `as_linen`."""
    return getattr(module, "scope", None) is not None or getattr(module, "skip_rng", False)


CONSTANTS = "_constants"  # after a role, for the module's variables that are no parameters


class Part:
    """`role` names the module in messages, and its weights among those of its neighbours.

    A module that is bound to variables starts from those, as `pretrained`.
    """

    def __init__(self, role: str, module: nn.Module, method: str = "__call__") -> None:
        self.role, self._method = role, method
        self.module, variables = module.unbind() if module.scope is not None else (module, None)
        self.pretrained = {} if variables is None else self._by_role(variables)

    def init(self, key: jax.Array, *inputs: Tree) -> dict[str, Tree]:
        """New weights for such inputs, as `{role: weights}`. Any batch statistics and the like stand beside them."""
        with self.blaming(inputs):
            return self._by_role(self.module.init(key, *inputs, method=self._method))

    def apply(self, weights: dict[str, Tree], *inputs: Tree) -> Any:
        """Calls the module with its own entries of `weights`."""
        variables = {"params": weights.get(self.role, {})} | weights.get(self.role + CONSTANTS, {})
        with self.blaming(inputs):
            return self.module.apply(variables, *inputs, method=self._method)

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
        except flax.errors.ModifyScopeVariableError:
            raise self.refusal(
                "changes variables such as batch_stats as it runs, so actor and learner would disagree. Freeze "
                "nn.BatchNorm with use_running_average=True, or use nn.LayerNorm. Keep state in the memory."
            ) from None
        except Exception as error:
            below_oribi = traceback.extract_tb(error.__traceback__)[2:]  # The first two are this and its caller.
            users = [frame for frame in below_oribi if "site-packages" not in frame.filename]
            place = f" at {users[-1].filename}:{users[-1].lineno}" if users else ""
            called = call if isinstance(call, str) else ", ".join(map(describe_shapes, call))
            raise self.refusal(f"failed on {called}{place}: {type(error).__name__}: {error}") from error

    def _by_role(self, variables: Any) -> dict[str, Tree]:
        constants = dict(flax.core.unfreeze(variables))
        weights = {self.role: constants.pop("params", {})}
        return weights | {self.role + CONSTANTS: constants} if constants else weights


def describe_shapes(tree: Tree) -> str:
    """The nest with each array replaced by its shape, and anything else by its type."""
    return str(jax.tree.map(lambda x: list(x.shape) if hasattr(x, "shape") else type(x).__name__, tree))


Place = tuple[str, ...]  # ("weights", tower, role), ("parts", role) or NORMALIZER
NORMALIZER: Place = ("normalizer",)
NETWORK_NAMES = ("torso", "memory", "head", "policy", "value", "shared", "normalizer", "network")
_BELONGS_TO = {"projection": "memory", "further_outputs": "head"}


def by_place(params: Tree) -> dict[Place, Tree]:
    """The parameters, cut into those of each module."""
    towers = params["weights"].items()
    found: dict[Place, Tree] = {("weights", name, role): x for name, tower in towers for role, x in tower.items()}
    found |= {("parts", role): weights for role, weights in params.get("parts", {}).items()}
    return found | {NORMALIZER: params["normalizer"]}


def nest(pieces: dict[Place, Tree]) -> dict[str, Tree]:
    """The inverse of `by_place`, for all the places or some."""
    nested: dict[str, Tree] = {}
    for (*path, last), piece in pieces.items():
        level = nested
        for key in path:
            level = level.setdefault(key, {})
        level[last] = piece
    return nested


def name_of(place: Place) -> str:
    """Such as "torso", "value.torso" or "critics". Several places may have one."""
    role = place[-1].removesuffix(CONSTANTS)
    if place[0] != "weights":
        return role
    role = _BELONGS_TO.get(role, role)
    return role if place[1] == "shared" else f"{place[1]}.{role}"


def is_constant(place: Place) -> bool:
    """Whether it holds what no optimiser changes, such as statistics."""
    return place == NORMALIZER or place[-1].endswith(CONSTANTS)


def find(params: Tree, names: Iterable[str]) -> set[Place]:
    """The places of the parts with those names. "torso" is that of every tower, and "value" is all of one."""
    known: dict[str, set[Place]] = {}
    for place in by_place(params):
        for name in (name_of(place), *name_of(place).split(".")):
            known.setdefault(name, set()).add(place)
    for name in names:
        if name not in known:
            raise OribiError(
                f"There is no part {name!r}.{suggestion(name, known)} There are {', '.join(sorted(known))}."
            )
    return {place for name in names for place in known[name]}

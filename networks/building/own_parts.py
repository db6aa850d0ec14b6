"""The modules and plain parameters that an agent has beside its network."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.errors import OribiError
from oribi.networks.building import places
from oribi.networks.building.bridge import as_linen
from oribi.networks.building.part import CONSTANTS, Part
from oribi.networks.needs import Module
from oribi.trees import Tree


class OwnParts:
    """`declared` is what `Agent.own_parts` returned."""

    def __init__(self, declared: dict[str, Any]) -> None:
        _check(declared)
        self.declared = declared
        self.modules = {
            name: Part(name, as_linen(part.module)) for name, part in declared.items() if isinstance(part, Module)
        }

    def init(self, key: jax.Array) -> dict[str, Tree]:
        """New weights for each module, and the first values of each plain parameter."""
        weights: dict[str, Tree] = {}
        for number, (name, part) in enumerate(self.declared.items()):
            if name in self.modules:
                weights |= self.modules[name].init(jax.random.fold_in(key, number), *part.inputs)
            else:
                weights[name] = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), part)
        return weights

    def bind(self, weights: dict[str, Tree]) -> dict[str, Any]:
        """A function for each module, and the arrays of each plain parameter. JAX can pass all of them around."""
        plain = {name: arrays for name, arrays in weights.items() if not name.endswith(CONSTANTS)}
        return plain | {name: jax.tree_util.Partial(part.apply, weights) for name, part in self.modules.items()}


def _check(declared: Any) -> None:
    if not isinstance(declared, dict):
        raise OribiError(f"own_parts returned a {type(declared).__name__}. Return a dict of parts by name.")
    for name, part in declared.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in places.NETWORK_NAMES or CONSTANTS in name:
            taken = ", ".join(places.NETWORK_NAMES)
            raise OribiError(f"own_parts has a part named {name!r}. Use a plain name other than {taken}.")
        if isinstance(part, nn.Module):
            remedy = f"Module({type(part).__name__}(...), model.example.features)"
            raise OribiError(f"own_parts must give examples of the inputs of {name!r}, as in {remedy}.")

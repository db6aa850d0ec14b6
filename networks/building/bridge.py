"""Flax NNX modules as linen modules."""

import sys
from typing import Any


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

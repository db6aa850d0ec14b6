"""A user's Flax modules as JSON. Reading one back calls nothing but Flax module classes."""

import dataclasses
import functools
from typing import Any

import flax.core
import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from oribi.errors import OribiError
from oribi.experiments.storage.recording.captures import describe_object
from oribi.experiments.storage.trust import Trust

_NNX_MODULE = "flax.nnx.module.Module"  # by name, because NNX is slow to import
_FUNCTIONS = {name: getattr(nn, name) for name in ("relu", "tanh", "sigmoid", "elu", "gelu", "silu", "leaky_relu")}
_DTYPES = {name: getattr(jnp, name) for name in ("float32", "bfloat16", "float16", "int32")}


def describe_value(value: Any) -> Any:
    """A module, or one of its fields, as JSON. What is not data is marked as unstorable."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, nn.Module):
        value = value if value.scope is None else value.unbind()[0]  # Its weights are in the checkpoints.
        fields = [f for f in dataclasses.fields(value) if f.init and f.name != "parent"]
        changed = {f.name: getattr(value, f.name) for f in fields if getattr(value, f.name) is not f.default}
        path = f"{type(value).__module__}:{type(value).__qualname__}"
        return {"module": path, "fields": {name: describe_value(field) for name, field in changed.items()}}
    if _is_nnx_class(value):
        return {"nnx": f"{value.__module__}:{value.__qualname__}"}
    if isinstance(value, flax.core.FrozenDict):
        value = dict(value)
    if type(value) in (tuple, list):
        return {type(value).__name__: [describe_value(part) for part in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: describe_value(part) for key, part in value.items()}}
    for kind, known in (("function", _FUNCTIONS), ("dtype", _DTYPES)):
        if name := next((name for name, candidate in known.items() if candidate is value), None):
            return {kind: name}
    return describe_object(value)


def rebuild_value(stored: Any, trust: Trust) -> Any:
    """The inverse of `describe_value`. It raises at anything that is unstorable or not trusted."""
    rebuild = functools.partial(rebuild_value, trust=trust)
    match stored:
        case {"module": str(path), "fields": dict(fields)}:
            kind = trust.find_class(path, _is_linen_class, "a Flax module class")
            return kind(**{name: rebuild(field) for name, field in fields.items()})
        case {"nnx": str(path)}:
            return trust.find_class(path, _is_nnx_class, "a Flax module class")
        case {"tuple": parts}:
            return tuple(map(rebuild, parts))
        case {"list": parts}:
            return list(map(rebuild, parts))
        case {"dict": dict(parts)}:
            return {key: rebuild(part) for key, part in parts.items()}
        case {"function": name} if name in _FUNCTIONS:
            return _FUNCTIONS[name]
        case {"dtype": name} if name in _DTYPES:
            return _DTYPES[name]
        case dict():
            raise OribiError(f"it holds {next(iter(stored.values()), None)}, which is not stored as data")
    return stored


def _is_linen_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _is_nnx_class(value: Any) -> bool:
    return isinstance(value, type) and any(f"{x.__module__}.{x.__name__}" == _NNX_MODULE for x in value.__mro__)

"""What the suites' files have in common."""

import dataclasses
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from oribi.errors import OribiError, suggestion


def with_fields(params: Any, changes: dict[str, Any]) -> Any:
    """An env's parameters with some of their fields replaced."""
    known = field_names(params)
    for name in changes:
        if name not in known:
            hint = suggestion(name, known) or f" It has {', '.join(known) or 'none'}."
            raise OribiError(f"env_kwargs names {name!r}, which is no parameter of the env.{hint}")
    return dataclasses.replace(params, **changes) if changes else params


def field_names(params: Any) -> list[str]:
    """Those of a dataclass. Anything else has none."""
    return [field.name for field in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []


def refuse_arguments(kwargs: dict[str, Any]) -> None:
    """For an env that has been made, and has no parameters apart from itself."""
    if kwargs:
        raise OribiError(f"The env is made already, so it cannot take env_kwargs such as {next(iter(kwargs))!r}.")


def is_on_accelerator() -> bool:
    """Whether JAX runs on one. A loop over the resets that are due makes it wait for the host on every step."""
    return jax.default_backend() != "cpu"


def box_of(shown: Any, low: Any = -np.inf, high: Any = np.inf) -> spaces.Box:
    """A Box with the shape and type of an array that an env gives, which suites often declare otherwise."""
    dtype = np.dtype(shown.dtype)
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = np.clip(np.float64(low), least, most), np.clip(np.float64(high), least, most)

    def fitted(bound: Any, extreme: Any) -> np.ndarray:
        bound = np.asarray(bound)
        bound = bound.reshape(shown.shape) if bound.size == np.prod(shown.shape) else extreme(bound)
        return np.broadcast_to(bound, shown.shape).astype(dtype)

    return spaces.Box(fitted(low, np.min), fitted(high, np.max), shown.shape, dtype.type)

"""A run's `env_kwargs`, stored so that they come back with their types, or are known not to."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.recording.module_records import is_complete

MOST_ARRAY_BYTES = 2**20
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class _NotData(Exception):
    """The value cannot be stored."""


def describe_arguments(kwargs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The record's `env_data`: each argument's `digest`, and its `value` unless that cannot be stored."""
    described: dict[str, dict[str, Any]] = {name: {"digest": digest(value)} for name, value in kwargs.items()}
    for name, value in kwargs.items():
        try:
            described[name]["value"] = _encode(value)
        except _NotData:
            continue
    return described


def stored_arguments(stored: dict[str, Any], given: dict[str, Any], *, exact: bool) -> dict[str, Any]:
    """The given `env_kwargs`, and the run's own for those that were left out.

    Unless they must be `exact`, an argument whose type was not stored may come back as plain JSON.
    """
    kwargs, missing = dict(given), []
    for name, plain in stored["env_kwargs"].items():
        if name in given:
            continue
        described = stored.get("env_data", {}).get(name)
        # Some of envpool's options name a program for it to start.
        chooses_a_program = stored["env"]["backend"] == "envpool" and name.endswith("_path")
        if chooses_a_program:
            missing.append(name)
        elif described and "value" in described:
            kwargs[name] = decode_argument(name, described["value"])
        elif is_complete(plain) and not (exact and described):
            kwargs[name] = plain
        else:
            missing.append(name)
    if missing:
        raise OribiError(f"The run cannot supply these env_kwargs by itself: {', '.join(missing)}. Pass them again.")
    return kwargs


def _encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [_encode(part) for part in value]}
    if type(value) is dict:
        return {"dict": [[_encode(key), _encode(part)] for key, part in value.items()]}
    if isinstance(value, Path):
        return {"path": str(value)}
    is_array = type(value) is np.ndarray or isinstance(value, np.generic)
    if is_array and value.dtype.kind in "biufU" and value.nbytes <= MOST_ARRAY_BYTES:
        return {"array": base64.b64encode(value.tobytes()).decode(), "dtype": value.dtype.str, "shape": value.shape}
    raise _NotData


def decode_argument(name: str, stored: Any) -> Any:
    """One argument from its stored `value`."""
    try:
        return _decode(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise OribiError(f"The run's env_kwargs[{name!r}] is damaged: {error!r}. Pass it again.") from None


def _decode(stored: Any) -> Any:
    match stored:
        case {"dict": pairs}:
            return {_decode(key): _decode(part) for key, part in pairs}
        case {"path": path}:
            return Path(path)
        case {"array": text, "dtype": dtype, "shape": shape}:
            return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()[()]
        case dict():
            ((kind, parts),) = stored.items()
            return _COLLECTIONS[kind](map(_decode, parts))
    return stored

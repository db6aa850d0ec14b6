"""Arguments of envs and wrappers as JSON, from which they come back with their types."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError

UNSTORABLE = "unstorable"  # marks the place of something that is not data
MOST_ARRAY_BYTES = 2**20
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class _NotData(Exception):
    """The value cannot be stored."""


def is_complete(stored: Any) -> bool:
    """Whether nothing in a stored value had to be left out because it was not data."""
    return f'"{UNSTORABLE}":' not in json.dumps(stored)


def plain_json(value: Any) -> Any:
    """A value as JSON for people to read. Types are lost, and what is not data is marked as unstorable."""

    def plain(part: Any) -> Any:
        if isinstance(part, np.ndarray | np.generic) and part.nbytes <= MOST_ARRAY_BYTES:
            return part.tolist()
        return str(part) if isinstance(part, Path) else {UNSTORABLE: type(part).__qualname__}

    try:
        return json.loads(json.dumps(value, default=plain, skipkeys=True))
    except ValueError as error:  # as for a list that contains itself
        raise OribiError(f"The settings cannot be stored: {error}.") from None


def encode_argument(value: Any) -> dict[str, Any]:
    """The encoded argument under the key "value", or an empty dict if it is not plain data."""
    try:
        return {"value": _encode(value)}
    except (_NotData, RecursionError):
        return {}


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
        raise OribiError(f"The run's stored argument {name!r} is damaged: {error!r}. Pass it again.") from None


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

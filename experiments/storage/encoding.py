"""Short fingerprints of data in any container, to notice that it has changed.

Arguments of envs and wrappers as JSON, from which they come back with their types.
"""

import base64
import functools
import hashlib
import inspect
import json
import logging
import numbers
import os
import random
from collections.abc import Callable, Collection, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError

_MOST_ELEMENTS_AS_A_LIST = 1_000
_MOST_DEPTH = 12
_NOT_DATA = (np.random.Generator, np.random.RandomState, random.Random, logging.Logger)  # They change with use.


def digest(value: Any, expand: Callable[[Any], Any] = lambda part: part) -> str:
    """A hash that is the same in every process for the same data. Stored runs rely on these rules.

    A tuple, a list and a small array count alike, as do 1 and 1.0. A function counts by its name alone, unless
    `expand`, which is called on each part, replaces it with more.
    """
    return hashlib.sha256(_describe(value, (), expand).encode(errors="backslashreplace")).hexdigest()[:16]


def _describe(value: Any, above: tuple[int, ...], expand: Callable[[Any], Any]) -> str:
    """`above` has the ids of the containers on the way here, so that a cycle ends."""
    if id(value) in above or len(above) > _MOST_DEPTH or isinstance(value, _NOT_DATA):
        return "..."
    describe = functools.partial(_describe, above=(*above, id(value)), expand=expand)
    value = expand(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, str | bytes | numbers.Number | range):
        return repr(value)
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return getattr(value, "__qualname__", None) or value.__name__
    if hasattr(value, "__array__"):
        return _describe_array(value, describe)
    if isinstance(value, Mapping):
        return str(sorted((describe(key), describe(part)) for key, part in value.items()))
    if isinstance(value, Set):
        return str(sorted(describe(part) for part in value))
    if isinstance(value, Collection) and not hasattr(value, "__dict__"):
        return f"[{','.join(describe(part) for part in value)}]"
    return _describe_object(value, describe)


def _describe_array(value: Any, describe: Callable[[Any], str]) -> str:
    """Anything that NumPy can read, such as a table. A table's labels count too."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # as for a tensor on a GPU
        return type(value).__qualname__
    if array.size <= _MOST_ELEMENTS_AS_A_LIST or array.dtype.hasobject:
        contents = describe(array.tolist())
    else:
        contents = f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    labels = [getattr(value, name, None) for name in ("columns", "index")]
    return contents + "".join(describe(label) for label in labels if isinstance(label, Collection))


def _describe_object(value: Any, describe: Callable[[Any], str]) -> str:
    names = [
        *getattr(value, "__dict__", ()),
        *(n for kind in type(value).__mro__ for n in getattr(kind, "__slots__", ())),
    ]
    attributes = {name: getattr(value, name, None) for name in names if not name.startswith("__")}
    # An attribute is often None until its generator or cache is first used.
    data = {name: part for name, part in attributes.items() if part is not None and not isinstance(part, _NOT_DATA)}
    items = list(value) if isinstance(value, list | tuple) else None  # A subclass of these has attributes too.
    text = repr(value) if not names and " at 0x" not in repr(value) else ""  # as for a date
    return f"{type(value).__qualname__}({describe(data)}{describe(items)}{text})"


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

"""Short fingerprints of data in any container, to notice that it has changed."""

import functools
import hashlib
import inspect
import logging
import numbers
import os
import random
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any

import numpy as np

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

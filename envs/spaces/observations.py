"""From what an env returns to arrays. Harmless differences are cast and real faults are named."""

import functools
import operator
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oribi.envs.spaces.masks import MASK_KEY, as_mask, describe_place, mask_keys
from oribi.envs.spaces.text import tokenize
from oribi.envs.spaces.values import LARGEST_FLOAT, as_numbers
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.trees import Tree


def encode_observation(spec: Tree, value: Any, leading: tuple[int, ...] = (), path: str = "observation") -> Tree:
    """Encodes one observation, or a batch of them with the `leading` axis on every leaf."""
    if isinstance(spec, Leaf):
        return (_encode_text if spec.kind == "text" else _encode_numbers)(spec, value, leading, path)
    if isinstance(spec, dict):
        if not isinstance(value, Mapping) or any(key not in value for key in spec):
            found = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is a {type(value).__name__}"
            raise OribiError(f"{path} {found}, but its space is a Dict with the keys {list(spec)}.")
        return {key: encode_observation(spec[key], value[key], leading, f"{path}[{key!r}]") for key in spec}
    if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(spec):
        raise OribiError(f"{path} is {reprlib.repr(value)}, but its space is a Tuple of {len(spec)}.")
    return tuple(encode_observation(part, value[i], leading, f"{path}[{i}]") for i, part in enumerate(spec))


def encode_mask(spec: Spec, observation: Any, info: Any, leading: tuple[int, ...] = ()) -> np.ndarray | None:
    """The legal choices, from where the spec says that they are."""
    if spec.mask_source is None:
        return None
    keys = mask_keys(spec) if spec.mask_source == "observation" else (MASK_KEY,)
    given = functools.reduce(operator.getitem, keys, observation if spec.mask_source == "observation" else info)
    return as_mask(spec, given, describe_place(spec.mask_source, keys), leading)


def _encode_numbers(leaf: Leaf, value: Any, leading: tuple[int, ...], path: str) -> np.ndarray:
    array, shape = as_numbers(value, path), leading + leaf.shape
    if array.shape != shape:
        same_but_for_unit_axes = [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
        if not same_but_for_unit_axes:
            raise OribiError(f"{path} has shape {array.shape}, but its space says {shape}.")
        array = array.reshape(shape)
    if array.dtype.kind == "f" and not (fits := np.abs(array) <= LARGEST_FLOAT).all():
        raise OribiError(f"{path} contains {array[~fits][0]}, but it must be finite in float32.")
    if leaf.kind == "discrete":
        if ((array < leaf.low) | (array > leaf.high)).any():
            raise OribiError(f"{path} is {reprlib.repr(array.tolist())}, outside its space of {leaf}.")
        array = array - leaf.low
    if array.dtype == leaf.encoded_dtype:
        return array
    encoded = array.astype(leaf.encoded_dtype)
    if leaf.encoded_dtype.kind != "f" and (encoded != array).any():
        raise OribiError(
            f"{path} contains {array[encoded != array][0]}, which its space's type {leaf.dtype} cannot hold. "
            "Declare a float32 Box, or convert the values."
        )
    return encoded


def _encode_text(leaf: Leaf, value: Any, leading: tuple[int, ...], path: str) -> np.ndarray:
    if leading:
        if isinstance(value, str) or len(value) != leading[0]:
            raise OribiError(f"{path} must hold {leading[0]} texts, one for each row of the batch.")
        return np.stack([_encode_text(leaf, text, (), path) for text in value])
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        value = value.tobytes()
    if isinstance(value, np.ndarray | list | tuple) and np.size(value) == 1:
        value = np.asarray(value).item()
    if not isinstance(value, str | bytes):
        raise OribiError(f"{path} is {reprlib.repr(value)}, but its space is text.")
    try:
        return tokenize(value, leaf.size)
    except ValueError as error:
        raise OribiError(f"{path} cannot be read as text: {error}.") from None

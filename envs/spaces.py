"""Gymnasium's spaces as a `Spec`, and observations as the arrays that the network gets.

`describe_spaces` makes the spec, with a guess of what each Box holds, which `with_roles` lets the user override.
`encode_observation` casts the harmless differences between an observation and its space, and names the real faults.
"""

import dataclasses
import functools
import numbers
import operator
import re
import reprlib
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oribi.envs.masks import MASK_KEY, MASK_NAMES, MISFIT, as_mask, describe_place, mask_keys, named_like_masks
from oribi.envs.values import LARGEST_FLOAT, as_numbers
from oribi.errors import OribiError, suggestion
from oribi.specs import Leaf, Role, Spec
from oribi.types import Tree, leaves

VOCABULARY_SIZE = 2**16
_WORD_OR_MARK = re.compile(r"\w+|[^\w\s]")
MISSION_WORDS, BABYAI_MISSION_WORDS, MOST_TEXT_WORDS = 32, 96, 256
_MOST_INTEGER_CHOICES = 256  # A wider integer Box is acted on as a continuous one, and rounded.
_USUAL_FRAME = 64  # the least side of the square frames that envs commonly give
_REMEDIES = {
    "Sequence": "Pad it to a fixed length and declare a Box.",
    "Graph": "Pad its nodes and edges to fixed sizes and declare a Dict of Boxes.",
    "OneOf": "Declare a Dict with a Discrete selector and one entry for each alternative.",
    "Text": "Text can be observed but not produced. Choose among phrases with a Discrete.",
}
WHOLE = "observation"  # what `observe_as` calls an observation that has no parts


def describe_spaces(observation_space: Any, action_space: Any, info: Mapping[str, Any], frames: int = 1) -> Spec:
    """The spec of an env whose first `info` is given, and whose observation may stack `frames` frames.

    The spec has an action mask if there is one in the observation or in `info["action_mask"]`. A `MaskReader` finds
    masks in other places.
    """
    observation = _describe(observation_space, "observation", acting=False)
    if isinstance(observation, Leaf) and observation.role == "image" and observation.shape[0] % frames == 0:
        observation = dataclasses.replace(observation, frames=frames)
    spec = Spec(observation, _describe(action_space, "action", acting=True))
    for keys, part in named_like_masks(observation) if spec.choices else ():
        size = sum(leaf.size for leaf in leaves(part))
        if size != sum(spec.choices) and (keys == (MASK_KEY,) or (keys[-1] in MASK_NAMES and not mask_keys(spec))):
            place = describe_place("observation", keys)
            raise OribiError(f"{place} has {size} entries, but the action has {sum(spec.choices)} choices. {MISFIT}")
    if mask_keys(spec):
        return dataclasses.replace(spec, mask_source="observation")
    return dataclasses.replace(spec, mask_source="info") if spec.choices and info.get(MASK_KEY) is not None else spec


def _describe(space: Any, path: str, acting: bool) -> Tree:
    # Classes are told by name, so that the spaces of the old `gym` package pass too.
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if kinds & {"Dict", "Tuple"} and not len(space.spaces):
        raise OribiError(f"{path} is an empty space. Remove it.")
    if "Dict" in kinds:
        keys = sorted(_plain_keys(list(space.spaces), path))
        return {key: _describe(space.spaces[key], f"{path}[{key!r}]", acting) for key in keys}
    if "Tuple" in kinds:
        return tuple(_describe(part, f"{path}[{index}]", acting) for index, part in enumerate(space.spaces))
    if "MissionSpace" in kinds and not acting:
        return text_leaf(BABYAI_MISSION_WORDS if "BabyAIMissionSpace" in kinds else MISSION_WORDS)
    if kinds & {"Box", "MultiDiscrete", "MultiBinary"} and 0 in space.shape:
        raise OribiError(f"{path} has shape {space.shape}, which holds nothing. Remove it.")
    if kinds & {"Discrete", "MultiDiscrete"}:
        start, counts = getattr(space, "start", 0), space.n if "Discrete" in kinds else space.nvec
        return _leaf("discrete", space.shape, space.dtype, start, np.asarray(counts, np.int64) + start - 1)
    if "MultiBinary" in kinds:
        return _leaf("discrete", space.shape, space.dtype, 0, 1)
    if "Box" in kinds:
        box = _leaf("box", space.shape, space.dtype, space.low, space.high)
        if acting and box.dtype.kind != "f" and (box.high - box.low).max() < _MOST_INTEGER_CHOICES:
            return _leaf("discrete", space.shape, space.dtype, space.low, space.high)
        return dataclasses.replace(box, taken_as="vector") if not acting and _is_table(box) else box
    if "Text" in kinds and not acting:
        return text_leaf(min(space.max_length, MOST_TEXT_WORDS))
    remedy = _REMEDIES.get(
        type(space).__name__,
        "Wrap the env so that it declares a Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or Tuple.",
    )
    raise OribiError(f"{path} is a {type(space).__name__}, which has no fixed array form. {remedy}")


def text_leaf(words: int) -> Leaf:
    """The spec of a text of up to so many words."""
    return _leaf("text", (words,), np.int32, 0, VOCABULARY_SIZE - 1)


def _leaf(kind: Any, shape: Any, dtype: Any, low: Any, high: Any) -> Leaf:
    shape = tuple(int(n) for n in shape)
    bound_type = np.int64 if kind == "discrete" else np.float64
    low, high = (np.broadcast_to(bound, shape).astype(bound_type) for bound in (low, high))
    return Leaf(kind, shape, np.dtype(dtype), low, high)


def _is_table(box: Leaf) -> bool:
    """Whether a Box has the shape of an image but not its values. All pixels share the same narrow bounds."""
    low, high = box.low.min(), box.high.max()
    if box.encoded_dtype == np.float32:
        like_pixels = low >= -1 and high <= 255 and (box.low == low).all() and (box.high == high).all()
    else:
        like_pixels = high - low < 2**16
    sides = sorted(box.shape)[-2:]
    like_frames = len(box.shape) > 2 and sides[0] == sides[1] >= _USUAL_FRAME  # as after standardising pixels
    return box.role == "image" and not (like_pixels or like_frames)


def _plain_keys(keys: list[Any], path: str) -> list[Any]:
    """The keys of a Dict as plain strings or integers, which equal them and can be stored without their class."""
    if all(isinstance(key, str) for key in keys):
        return [str.__str__(key) for key in keys]
    if all(isinstance(key, numbers.Integral) for key in keys):
        return [int(key) for key in keys]
    raise OribiError(f"The keys of {path} are {keys}. Use strings for all of them, or the members of an enum.StrEnum.")


def with_roles(spec: Spec, roles: Mapping[str, Role]) -> Spec:
    """The spec with the roles that `observe_as` gives. It names a part by its key, with dots between nested keys."""
    known: list[str] = []

    def visit(tree: Tree, name: str) -> Tree:
        if isinstance(tree, Leaf):
            known.append(name or WHOLE)
            return _taken_as(tree, roles[known[-1]], known[-1]) if known[-1] in roles else tree
        prefix = f"{name}." if name else ""
        if isinstance(tree, dict):
            return {key: visit(part, f"{prefix}{key}") for key, part in tree.items()}
        return tuple(visit(part, f"{prefix}{index}") for index, part in enumerate(tree))

    observation = visit(spec.observation, "")
    for name in roles:
        if name not in known:
            hint = suggestion(name, known) or f" There is {', '.join(known)}."
            raise OribiError(f"observe_as names {name!r}, which is no part of the observation.{hint}")
    return dataclasses.replace(spec, observation=observation)


def _taken_as(leaf: Leaf, role: Role, name: str) -> Leaf:
    if leaf.kind != "box":
        need = "a Box"
    elif role == "image" and len(leaf.shape) not in (2, 3, 4):
        need = "2 to 4 axes"
    elif role == "grid" and (leaf.encoded_dtype == np.float32 or leaf.high.max() - leaf.low.min() > 255):
        need = "integers with up to 256 values"
    else:
        return leaf if role == leaf.role else dataclasses.replace(leaf, taken_as=role)
    raise OribiError(f"observe_as cannot take {name} as {role!r}: that needs {need}, and it is {leaf}.")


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
    """The action mask of an observation and its info, read from the place that the spec names."""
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
    if array.dtype.kind == "f":
        fits = np.isfinite(array) if array.itemsize <= 4 else np.abs(array) <= LARGEST_FLOAT
        if np.count_nonzero(fits) < array.size:  # On a small array, `all` takes several times as long.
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


@functools.lru_cache(maxsize=4096)
def tokenize(text: str | bytes, length: int) -> np.ndarray:
    """Hashes each word and punctuation mark to a token from 1 to 65535, and pads with 0. Bytes are zero-padded UTF-8.

    The tokens are the same in every process, and there is no vocabulary to learn or store.
    """
    words = _WORD_OR_MARK.findall(text.rstrip(b"\0").decode() if isinstance(text, bytes) else text)
    if len(words) > length:
        raise ValueError(f"it has {len(words)} words and the limit is {length}")
    tokens = np.zeros(length, np.int32)
    tokens[: len(words)] = [zlib.crc32(word.encode()) % (VOCABULARY_SIZE - 1) + 1 for word in words]
    tokens.flags.writeable = False
    return tokens

"""From gymnasium spaces to specs."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from oribi.envs.spaces.masks import MASK_KEY, MASK_NAMES, MISFIT, describe_place, mask_keys, named_like_masks
from oribi.envs.spaces.text import VOCABULARY_SIZE
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.trees import Tree, leaves

MISSION_WORDS, BABYAI_MISSION_WORDS, MOST_TEXT_WORDS = 32, 96, 256
_MOST_INTEGER_CHOICES = 256  # A wider integer Box is acted on as a continuous one, and rounded.
_USUAL_FRAME = 64  # the least side of the square frames that envs commonly give
_REMEDIES = {
    "Sequence": "Pad it to a fixed length and declare a Box.",
    "Graph": "Pad its nodes and edges to fixed sizes and declare a Dict of Boxes.",
    "OneOf": "Declare a Dict with a Discrete selector and one entry for each alternative.",
    "Text": "Text can be observed but not produced. Choose among phrases with a Discrete.",
}


def describe_spaces(observation_space: Any, action_space: Any, info: Mapping[str, Any], frames: int = 1) -> Spec:
    """The spec of an env whose first `info` is given, and whose observation may stack `frames` frames.

    It shows a mask in the observation or under the usual key of `info`. `MaskReader` finds the others.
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


def text_leaf(words: int) -> Leaf:
    """The leaf for a text of up to so many words."""
    return _leaf("text", (words,), np.int32, 0, VOCABULARY_SIZE - 1)


def _leaf(kind: Any, shape: Any, dtype: Any, low: Any, high: Any) -> Leaf:
    shape = tuple(int(n) for n in shape)
    bound_type = np.int64 if kind == "discrete" else np.float64
    low, high = (np.broadcast_to(bound, shape).astype(bound_type) for bound in (low, high))
    return Leaf(kind, shape, np.dtype(dtype), low, high)


def _is_table(box: Leaf) -> bool:
    """Whether it has the shape of an image but not the values. Pixels share their bounds, and those are narrow."""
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

"""Whatever plainly is a number or a picture, as an array.

The legal choices of an action, from any of the places and forms in which envs commonly offer them.
"""

import dataclasses
import decimal
import functools
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.types import Tree, leaves

LARGEST_FLOAT = np.finfo(np.float32).max
_CHANNELS = (1, 3, 4)
_ROUNDING = 0.01  # by which a float picture may stray from its range


def as_numbers(value: Any, path: str) -> np.ndarray:
    """An array of booleans, integers or floats. `path` names the value in a refusal."""
    try:
        array = np.asarray(_off_its_device(value))
        if array.dtype == object:  # as in a row of a table whose other columns hold text
            array = np.array(_plain(array.tolist()))
    except ValueError:
        raise OribiError(f"{path} is ragged: {reprlib.repr(value)}.") from None
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # such as bfloat16
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise OribiError(f"{path} is {reprlib.repr(value)}, but it must be made of numbers.")
    return array


def _off_its_device(value: Any) -> Any:
    """NumPy cannot read a PyTorch tensor that tracks gradients or lies on a GPU."""
    return value.detach().cpu() if hasattr(value, "detach") else value


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    is_real = isinstance(value, numbers.Real | decimal.Decimal)
    return float(value) if is_real else value


def encode_scalar(value: Any, name: str) -> float:
    """A reward or a flag, given as a number or as an array of one."""
    if not isinstance(value, float | int):
        array = as_numbers(list(value.values()) if isinstance(value, Mapping) else value, name)
        if array.size != 1 or isinstance(value, Mapping):
            raise OribiError(
                f"{name} is {reprlib.repr(value)}, but it must be a single number. Several objectives need a wrapper "
                "that sums them, and several players need PettingZoo's parallel API."
            )
        value = array.item()
    if not abs(value) <= float(LARGEST_FLOAT):  # This also catches NaN.
        raise OribiError(f"{name} is {value}, but it must be finite.")
    return value


def as_picture(value: Any) -> np.ndarray:
    """A uint8 array `[H, W, 3]`, from grey or colour pixels in 0..255 or 0..1, with channels at either end."""
    if isinstance(value, list | tuple) and value and np.ndim(value[-1]) == 3:
        value = value[-1]  # the newest of several frames
    if hasattr(value, "convert"):  # One of Pillow's images may hold indices into a palette.
        value = value.convert("RGB")
    pixels = as_numbers(value, "the picture")
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and len(pixels) in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise OribiError(f"the picture has shape {pixels.shape}.")
    if pixels.dtype != np.uint8:
        if not (pixels.min() >= -_ROUNDING and pixels.max() <= 255 + _ROUNDING):
            raise OribiError(f"the picture has values from {pixels.min():g} to {pixels.max():g}.")
        are_shares = pixels.dtype.kind in "bf" and pixels.max() <= 1 + _ROUNDING
        pixels = np.rint(pixels * (255.0 if are_shares else 1.0)).clip(0, 255).astype(np.uint8)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


MASK_KEY = "action_mask"
MASK_NAMES = (
    MASK_KEY,
    "action_masks",
    "actions_mask",
    "get_action_mask",
    "legal_action_mask",
    "legal_actions_mask",
    "valid_action_mask",
    "valid_actions_mask",
)
# These may hold a mask too, but more often list the legal actions themselves.
LIST_NAMES = ("legal_actions", "legal_moves", "valid_actions", "available_actions", "avail_actions")
_NAMES = frozenset(MASK_NAMES + LIST_NAMES)
MISSING = "the action mask is missing. An env that gives a mask on reset must give one on every step."
MISFIT = (
    "A mask has one entry for each choice. To mask combinations of choices, make them one Discrete. If it is no mask, "
    "rename it."
)
ALLOWS_NOTHING = "the action mask allows nothing, but the episode has not ended."

Keys = tuple[str | int, ...]


def mask_keys(spec: Spec) -> Keys:
    """The way from the observation to the mask in it, which is empty if it holds none."""

    def fits(keys: Keys, tree: Tree) -> bool:
        is_binary = all(leaf.low.min() >= 0 and leaf.high.max() <= 1 for leaf in leaves(tree))
        return sum(leaf.size for leaf in leaves(tree)) == sum(spec.choices) and (is_binary or keys[-1] in MASK_NAMES)

    found = [keys for keys, tree in named_like_masks(spec.observation) if fits(keys, tree)]
    return min(found, key=lambda keys: (len(keys), keys[-1] != MASK_KEY), default=())


def named_like_masks(tree: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, Tree]]:
    """Each part of an observation that has the name of a mask or of a list of actions, with the way to it."""
    if keys and keys[-1] in _NAMES:
        yield keys, tree
    if not isinstance(tree, Leaf):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from named_like_masks(part, (*keys, key))


def rows_with(info: Mapping[str, Any], key: str) -> Any:
    """Which rows of a vector env's info have the key. gymnasium marks them under the env's own key, after a `_`."""
    own_key = next((each for each in info if each == key), key)
    return info.get(f"_{own_key}", info.get(f"_{key}", True))


def describe_place(holder: str, keys: Keys) -> str:
    """As a user would index it."""
    return holder + "".join(f"[{key!r}]" for key in keys)


def as_mask(spec: Spec, given: Any, place: str, leading: tuple[int, ...] = ()) -> np.ndarray:
    """One row of booleans, from a flat mask or from one mask for each part of the action."""
    if isinstance(given, list) and not leading and not np.isscalar(next(iter(given), 0)):
        given = tuple(given)
    mask = np.concatenate([as_numbers(part, place).reshape(*leading, -1) for part in leaves(given)], axis=-1)
    if mask.shape[-1] != sum(spec.choices):
        raise OribiError(f"{place} has {mask.shape[-1]} entries, but the action has {sum(spec.choices)} choices.")
    if mask.dtype != bool and ((mask != 0) & (mask != 1)).any():
        raise OribiError(f"{place} is {reprlib.repr(mask.tolist())}. Use 1 for a legal choice and 0 for the others.")
    return mask.astype(bool)


def _from_list(spec: Spec, given: Any, place: str) -> np.ndarray:
    """A mask from a list of the legal actions, or from what turns out to be a mask after all."""
    if len(spec.choices) > 1:
        return as_mask(spec, given, place)
    values = as_numbers(sorted(given) if isinstance(given, set | frozenset) else given, place).ravel()
    (count,) = spec.choices
    if len(values) == count and np.isin(values, (0, 1)).all():
        # A list repeats no action. Only [0, 1] could be either, and then the type decides.
        could_be_a_list = len(set(values.tolist())) == count and values.dtype in (np.int32, np.int64)
        if not could_be_a_list:
            return values.astype(bool)
    first = next(leaf.low.item() for leaf in leaves(spec.action) if leaf.kind == "discrete")
    actions = first + np.arange(count)
    if not np.isin(values, actions).all():
        raise OribiError(f"{place} is {reprlib.repr(given)}, which is neither a mask nor a list of actions.")
    return np.isin(actions, values)


class Offer(NamedTuple):
    """Something that an env has shown under a mask's name."""

    place: str
    name: str
    value: Any


class MaskReader:
    """For one env or one vector env. `ask` gets a mask from the env itself, on steps that carry none."""

    def __init__(self, spec: Spec, warn: Callable[[str], None], ask: Callable[[], Offer] | None = None) -> None:
        self._spec, self._warn, self._ask = spec, warn, ask
        self._keys = mask_keys(spec)
        self._observed_place = describe_place("observation", self._keys)
        self._origin = ""

    def complete_spec(self) -> Spec:
        """The spec with the mask that has been read so far, if any."""
        if not self._origin:
            return self._spec
        return dataclasses.replace(self._spec, mask_source=self._spec.mask_source or "info", mask_origin=self._origin)

    def describe_late_mask(self) -> str:
        """The refusal of a mask that the first reset did not offer."""
        return (
            f"{self._origin} is an action mask, but the first reset had none, so the policy was built without one. "
            "Offer it on every reset and step, with all ones where every action is legal, or from a method "
            "action_masks(), and start a new run. If it is no mask, rename it."
        )

    def read(self, observation: Any, info: Mapping[str, Any]) -> np.ndarray | None:
        """What every mask of this step allows, or None if it has none."""
        masks = [mask for offer in self._offers(observation, info) if (mask := self._convert(offer)) is not None]
        if not masks and self._ask:
            return self._convert(self._ask())
        return functools.reduce(operator.and_, masks) if masks else None

    def read_batch(self, observation: Any, info: Mapping[str, Any], rows: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The same for a vector env: `[rows, choices]`, and which rows have a mask. The others allow everything."""
        offers = self._offers(observation, info) or ([self._ask()] if self._ask else [])
        if not offers:
            return None
        masks, given = np.ones((rows, sum(self._spec.choices)), bool), np.zeros(rows, bool)
        for offer in offers:
            is_observed = offer.place == self._observed_place
            present = np.asarray(is_observed or rows_with(info, offer.name)) & np.ones(rows, bool)
            is_regular = all(isinstance(part, np.ndarray) and part.dtype != object for part in leaves(offer.value))
            if is_observed or (offer.name in MASK_NAMES and is_regular and not isinstance(offer.value, tuple)):
                if (mask := self._convert(offer, (rows,))) is not None:
                    masks &= mask | ~present[:, None]
                    given |= present
                continue
            for row in np.flatnonzero(present):
                if (mask := self._convert(offer._replace(value=offer.value[row]))) is not None:
                    masks[row] &= mask
                    given[row] = True
        return (masks, given) if given.any() else None

    def _offers(self, observation: Any, info: Mapping[str, Any]) -> list[Offer]:
        offers = []
        if self._keys:
            offers.append(
                Offer(self._observed_place, MASK_KEY, functools.reduce(operator.getitem, self._keys, observation))
            )
        if not _NAMES.isdisjoint(info):
            offers += [Offer(f"info[{name!r}]", name, info[name]) for name in sorted(_NAMES) if name in info]
        return offers

    def _convert(self, offer: Offer, leading: tuple[int, ...] = ()) -> np.ndarray | None:
        """The offer as a mask. A flag, or something under a list's name that does not fit, is taken to be no mask."""
        if offer.value is None:
            return None
        if not self._spec.choices:
            self._warn(f"{offer.place} is not used as a mask, because the action has no discrete part.")
            return None
        try:
            if offer.name in MASK_NAMES:
                mask = as_mask(self._spec, offer.value, offer.place, leading)
            else:
                mask = _from_list(self._spec, offer.value, offer.place)
        except OribiError as error:
            if offer.name in MASK_NAMES and not isinstance(offer.value, bool | str):
                raise OribiError(f"{error} {MISFIT}") from None
            choices = sum(self._spec.choices)
            self._warn(f"{offer.place} is not used as a mask, which would need a 0 or 1 for each of {choices} choices.")
            return None
        self._origin = self._origin or offer.place
        return mask

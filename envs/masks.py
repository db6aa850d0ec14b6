"""Action masks: the legal choices of an action, from any of the places and forms in which envs commonly give them.

A mask is found by its name, in the observation, in `info`, or as a method or attribute of the env. A `MaskReader` does
that for each step. A late mask is one that an env's steps give and its first reset does not. For such an env, a step
without a mask allows every action.
"""

import dataclasses
import functools
import inspect
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from oribi.envs.values import as_numbers
from oribi.envs.wrappers import owner_of
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.types import Tree, leaves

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
# These names may hold a mask too, but more often list the legal actions themselves.
_LIST_NAMES = ("legal_actions", "legal_moves", "valid_actions", "available_actions", "avail_actions")
_NAMES = frozenset(MASK_NAMES + _LIST_NAMES)
_SORTED_NAMES = sorted(_NAMES)
MISSING = "the action mask is missing. An env that gives a mask on reset must give one on every step."
MISFIT = (
    "A mask has one entry for each choice. To mask combinations of choices, make them one Discrete. If it is no mask, "
    "rename it."
)
ALLOWS_NOTHING = "the action mask allows nothing, but the episode has not ended."
APPEARS_LATE = (
    "{} is an action mask, but the first reset had none, so the policy was built without one. "
    "Offer it on every reset and step, with all ones where every action is legal, or from a method "
    "action_masks(), and start a new run. If it is no mask, rename it."
)
_LATE = " of the steps that have it"  # This ends the `Spec.mask_origin` of a late mask, and so is stored with a run.

Keys = tuple[str | int, ...]


class MaskCandidate(NamedTuple):
    """A value that an env has given under the name of a mask, and that may or may not be one."""

    place: str  # where it was found, in words
    name: str
    value: Any


class StepMasks(NamedTuple):
    """The action masks of one step."""

    legal: np.ndarray  # [rows, choices], all true in a row that has no mask
    is_given: np.ndarray  # [rows]


class MaskReader:
    """Finds the masks in the steps of a vector env of `num_envs`, or of a single env if that is None.

    `ask` gets a mask from the env itself, and is called only on steps that carry none.
    """

    def __init__(
        self, spec: Spec, warn: Callable[[str], None], ask: Callable[[], MaskCandidate] | None, num_envs: int | None
    ) -> None:
        self._spec, self._warn, self._num_envs = spec, warn, num_envs
        self._ask = ask if spec.choices else None
        self._keys = mask_keys(spec)
        self._observed_place = describe_place("observation", self._keys)
        self._all_rows = np.ones(num_envs or 1, bool)
        self.origin = ""  # where the first mask was found, once one has been

    def all_legal(self) -> np.ndarray:
        """A mask `[rows, choices]` that allows everything."""
        return np.ones((self._num_envs or 1, sum(self._spec.choices)), bool)

    def read(self, observation: Any, info: Mapping[str, Any]) -> StepMasks | None:
        """The choices that all masks of this step allow, or None if the step has no mask."""
        candidates = self._candidates(observation, info)
        if not (candidates or self._ask):
            return None
        if self._num_envs is not None:
            return self._read_batch(candidates, info, self._num_envs)
        masks = [mask for candidate in candidates if (mask := self._convert(candidate)) is not None]
        if not masks and self._ask and (mask := self._convert(self._ask())) is not None:
            masks = [mask]
        return StepMasks(functools.reduce(operator.and_, masks)[None], self._all_rows) if masks else None

    def _read_batch(self, candidates: list[MaskCandidate], info: Mapping[str, Any], rows: int) -> StepMasks | None:
        legal, is_given = self.all_legal(), np.zeros(rows, bool)
        for candidate in [self._ask()] if self._ask and not candidates else candidates:
            place, name, value = candidate
            is_observed = place == self._observed_place
            present = np.asarray(is_observed or rows_with(info, name)) & self._all_rows
            is_regular = all(isinstance(part, np.ndarray) and part.dtype != object for part in leaves(value))
            if is_observed or (name in MASK_NAMES and is_regular and not isinstance(value, tuple)):
                if (mask := self._convert(candidate, (rows,))) is not None:
                    legal &= mask | ~present[:, None]
                    is_given |= present
                continue
            for row in np.flatnonzero(present):
                if (mask := self._convert(MaskCandidate(place, name, value[row]))) is not None:
                    legal[row] &= mask
                    is_given[row] = True
        return StepMasks(legal, is_given) if is_given.any() else None

    def _candidates(self, observation: Any, info: Mapping[str, Any]) -> list[MaskCandidate]:
        candidates = []
        if self._keys:
            observed = functools.reduce(operator.getitem, self._keys, observation)
            candidates.append(MaskCandidate(self._observed_place, MASK_KEY, observed))
        if not _NAMES.isdisjoint(info):
            candidates += [MaskCandidate(f"info[{name!r}]", name, info[name]) for name in _SORTED_NAMES if name in info]
        return candidates

    def _convert(self, candidate: MaskCandidate, leading: tuple[int, ...] = ()) -> np.ndarray | None:
        """The candidate as a mask, or None for a flag or for a value under a list's name that does not fit."""
        if candidate.value is None:
            return None
        if not self._spec.choices:
            self._warn(f"{candidate.place} is not used as a mask, because the action has no discrete part.")
            return None
        try:
            if candidate.name in MASK_NAMES:
                mask = as_mask(self._spec, candidate.value, candidate.place, leading)
            else:
                mask = _from_list(self._spec, candidate.value, candidate.place)
        except OribiError as error:
            if candidate.name in MASK_NAMES and not isinstance(candidate.value, bool | str):
                raise OribiError(f"{error} {MISFIT}") from None
            choices = sum(self._spec.choices)
            self._warn(
                f"{candidate.place} is not used as a mask, which would need a 0 or 1 for each of {choices} choices."
            )
            return None
        self.origin = self.origin or candidate.place
        return mask


def mask_keys(spec: Spec) -> Keys:
    """The keys that lead from the observation to the mask in it, or none if it holds no mask."""

    def fits(keys: Keys, tree: Tree) -> bool:
        is_binary = all(leaf.low.min() >= 0 and leaf.high.max() <= 1 for leaf in leaves(tree))
        return sum(leaf.size for leaf in leaves(tree)) == sum(spec.choices) and (is_binary or keys[-1] in MASK_NAMES)

    found = [keys for keys, tree in named_like_masks(spec.observation) if fits(keys, tree)]
    return min(found, key=lambda keys: (len(keys), keys[-1] != MASK_KEY), default=())


def named_like_masks(tree: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, Tree]]:
    """Yields the keys and the spec of each part of an observation that is named like a mask or a list of actions."""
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
    """A place as a user would index it, such as `info['action_mask']`."""
    return holder + "".join(f"[{key!r}]" for key in keys)


def as_mask(spec: Spec, given: Any, place: str, leading: tuple[int, ...] = ()) -> np.ndarray:
    """A boolean mask `[*leading, choices]`, from a flat mask or from one mask for each part of the action."""
    if isinstance(given, list) and not leading and not np.isscalar(next(iter(given), 0)):
        given = tuple(given)
    if isinstance(given, np.ndarray):
        mask = as_numbers(given, place).reshape(*leading, -1)
    else:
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


def find_mask_method(env: Any) -> Callable[[], MaskCandidate] | None:
    """A function that asks the env for its mask, if it has an attribute or a method such as `action_masks`."""
    for name in (*MASK_NAMES, *_LIST_NAMES):
        owner = owner_of(env, name)
        if owner is None:
            continue
        found = getattr(owner, name)
        if callable(found) and _works_without_arguments(found):
            return lambda: MaskCandidate(f"{name}()", name, found())
        # An attribute with a list's name is more often the fixed meaning of each action than a choice among them.
        if not callable(found) and name in MASK_NAMES:
            return lambda: MaskCandidate(f"the attribute {name}", name, getattr(owner, name))
    return None


def _works_without_arguments(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        pass
    try:
        method()
    except NotImplementedError:
        return False
    return True


def with_late_mask(spec: Spec, place: str) -> Spec:
    """The spec with a late mask, which steps give in that place."""
    return dataclasses.replace(spec, mask_source="info", mask_origin=place + _LATE)


def has_late_mask(spec: Spec) -> bool:
    """Whether the spec has come from `with_late_mask`, also by way of a stored run."""
    return spec.mask_origin.endswith(_LATE)

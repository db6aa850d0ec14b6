"""From the network's flat actions to actions that lie in the env's own space."""

import reprlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from oribi.envs.spaces.values import as_numbers
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.steps import Array
from oribi.trees import Tree, leaves, map_tree, named_leaves

_NOT_FINITE = "The policy produced an action that is not finite. Check the network for NaN."


class ActionDecoder:
    """Continuous values map from [-1, 1] onto their bounds, and are clipped to them."""

    def __init__(self, spec: Spec) -> None:
        self._action = spec.action
        self._choices = np.array(spec.choices, np.float32)
        self._out_of_range = f"The agent chose an action outside its {list(spec.choices)} choices."
        self._columns: dict[Leaf, slice] = {}
        self._scaling: dict[Leaf, tuple[np.ndarray, np.ndarray]] = {}
        start = 0
        discrete_first = sorted(leaves(spec.action), key=lambda leaf: leaf.kind != "discrete")
        for leaf in discrete_first:
            self._columns[leaf] = slice(start, start + leaf.size)
            start += leaf.size
            if leaf.kind == "box":
                self._scaling[leaf] = _centre_and_radius(leaf)

    def __call__(self, flat: np.ndarray) -> Tree:
        """Decodes `[N, A]` into the action space's nest, with a leading axis of N."""
        self.check(flat)
        return self.decode(flat)

    def check(self, flat: np.ndarray) -> None:
        """envpool aborts the process on a bad action, or silently accepts it, so none may reach it."""
        for cause, wrong in self.faults(flat).items():
            if wrong.any():
                raise OribiError(cause)

    def faults(self, flat: Array) -> dict[str, Array]:
        """Where each thing is wrong with actions `[..., A]`, by its description. It can be traced."""
        chosen, choices = flat[..., : len(self._choices)], self._choices.reshape((1,) * (flat.ndim - 1) + (-1,))
        return {
            _NOT_FINITE: ~(abs(flat) < np.inf).all(-1),
            self._out_of_range: ((chosen < 0) | (chosen >= choices)).any(-1),
        }

    def decode(self, flat: Array) -> Tree:
        """Decodes without checking. It uses array methods alone, so it can be traced too."""

        def decode_leaf(leaf: Leaf) -> Array:
            values = flat[:, self._columns[leaf]].reshape(-1, *leaf.shape)
            if leaf.kind == "discrete":
                values = values.astype(np.int32) + leaf.low[None]
            else:
                centre, radius = self._scaling[leaf]
                values = values * radius + centre
                values = values if leaf.dtype.kind == "f" else values.round()
            return clip_to_space(leaf, values)

        return map_tree(decode_leaf, self._action)

    def encode(self, action: Any) -> np.ndarray:
        """The inverse of `decode`: `[..., A]` from one action, or from many with the same leading axes."""
        try:
            parts = leaves(map_tree(lambda leaf, value: as_numbers(value, "action"), self._action, action))
        except (LookupError, TypeError, ValueError):
            raise OribiError(f"The action {reprlib.repr(action)} does not have the parts of its space.") from None
        named = list(named_leaves(self._action, "action"))
        leading = parts[0].shape[: max(0, parts[0].ndim - len(named[0][1].shape))]
        flat = np.empty((*leading, sum(leaf.size for _, leaf in named)), np.float32)
        for (path, leaf), values in zip(named, parts, strict=True):
            if values.shape != leading + leaf.shape:
                raise OribiError(f"{path} has shape {values.shape}, but {leading + leaf.shape} is needed.")
            flat[..., self._columns[leaf]] = self._encode_leaf(path, leaf, values).reshape(*leading, leaf.size)
        return flat

    def _encode_leaf(self, path: str, leaf: Leaf, values: np.ndarray) -> np.ndarray:
        if leaf.kind == "box":
            centre, radius = (part[0] for part in self._scaling[leaf])
            return (values - centre) / np.where(radius > 0, radius, 1)
        if not ((values >= leaf.low) & (values <= leaf.high) & (values % 1 == 0)).all():
            raise OribiError(f"{path} is {reprlib.repr(values.tolist())}, outside its space of {leaf}.")
        return values.astype(np.int64) - leaf.low


def _centre_and_radius(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Of a Box, with a batch axis. Where it is unbounded, the radius is 1 and the centre is as near 0 as it can be."""
    origin = np.clip(0, leaf.low, leaf.high)
    low, high = np.where(leaf.bounded, leaf.low, origin - 1), np.where(leaf.bounded, leaf.high, origin + 1)
    return (low + high)[None] / 2, (high - low)[None] / 2


def clip_to_space(leaf: Leaf, values: Array) -> Array:
    """Values `[N, ...]` within the leaf's bounds, in its type."""
    dtype = leaf.dtype if isinstance(values, np.ndarray) else leaf.encoded_dtype  # JAX has no 64-bit types.
    return values.clip(leaf.low[None], leaf.high[None]).astype(dtype)


def single_action(actions: Tree, row: int) -> Any:
    """One row's action where no space is at hand. A single choice is a plain int, and all else an array."""

    def pick(batch: np.ndarray) -> Any:
        is_choice = batch.ndim == 1 and batch.dtype.kind in "iu"
        return int(batch[row]) if is_choice else batch[row, ...].copy()

    return map_tree(pick, actions)


def like_sample(sample: Any, actions: Tree, row: int) -> Any:
    """One row's action in the types of `sample`, which is a sample of the env's own space."""
    if isinstance(sample, np.ndarray):
        return actions[row, ...].astype(sample.dtype)
    if isinstance(sample, Mapping):
        parts = {key: like_sample(part, actions[key], row) for key, part in sample.items()}
        return OrderedDict(parts) if isinstance(sample, OrderedDict) else parts
    if isinstance(sample, tuple):
        return tuple(like_sample(part, batch, row) for part, batch in zip(sample, actions, strict=True))
    return type(sample)(actions[row])

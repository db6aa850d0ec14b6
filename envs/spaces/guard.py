"""Where one env's spaces are not quite those of the run, its actions are brought within what it accepts."""

from collections.abc import Callable

import numpy as np

from oribi.envs.spaces.actions import clip_to_space
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.trees import Tree, leaves, map_tree

_WIDER_ACTIONS = (
    "an env's action space reaches beyond the bounds that the policy acts in, so some of its actions are never taken. "
    "Give all copies the same bounds, as gymnasium's RescaleAction does."
)
_WIDER_OBSERVATIONS = (
    "an env's observation space reaches beyond the bounds that the network is scaled to, which are those of the first "
    "env. Give all copies the same bounds."
)
_UNSEEN_MASK = (
    "the env offers an action mask that the policy does not take, because there was none on the first reset or when "
    "it was trained. Illegal choices are replaced by legal ones at random. To learn with the mask, offer it from the "
    "first reset on, in info['action_mask'] or from a method action_masks()."
)


class ActionGuard:
    """`own` is the env's spec, and `spec` the one under which actions are chosen. It raises if they do not fit."""

    def __init__(self, own: Spec, spec: Spec, seed: int, warn: Callable[[str], None]) -> None:
        if differences := spec.differences(own):
            raise OribiError(
                f"its spaces are not those of the run: {'; '.join(differences)}. Every copy needs the same spaces, "
                "for its whole life. Pad the observations, and mask the actions that do not apply."
            )
        self._own, self._seed, self._warn = own, seed, warn
        self._random: np.random.Generator | None = None
        pairs = list(zip(leaves(own.action), leaves(spec.action), strict=True))
        # The bounds of float vectors mean nothing to the network. Those of all else set a scale or the symbols.
        observed = zip(leaves(own.observation), leaves(spec.observation), strict=True)
        scaled = [(mine, runs) for mine, runs in observed if runs.role != "vector" or runs.encoded_dtype != np.float32]
        self._warnings = [
            text
            for text, some in ((_WIDER_ACTIONS, pairs), (_WIDER_OBSERVATIONS, scaled))
            if any(_is_wider(*pair) for pair in some)
        ]
        self._clips = not all(_same_values(*pair) for pair in pairs)
        self.is_needed = self._clips or bool(self._warnings)  # also without an unseen mask

    def __call__(self, actions: Tree, unseen_mask: np.ndarray | None) -> Tree:
        """Actions `[N, ...]` that are within bounds, and legal under a mask `[N, choices]` that the policy lacked."""
        while self._warnings:  # They wait until now, since a batch may conform to another spec before its first step.
            self._warn(self._warnings.pop())
        if self._clips:
            actions = map_tree(clip_to_space, self._own.action, actions)
        if unseen_mask is not None:
            self._warn(_UNSEEN_MASK)
            actions = self.make_legal(actions, unseen_mask)
        return actions

    def make_legal(self, actions: Tree, mask: np.ndarray) -> Tree:
        """A copy in which each illegal choice has been drawn anew among the legal ones."""
        self._random = self._random or np.random.default_rng(self._seed)
        actions = map_tree(np.array, actions)
        masks = iter(np.split(mask, np.cumsum(self._own.choices)[:-1], axis=1))
        for leaf, batch in zip(leaves(self._own.action), leaves(actions), strict=True):
            if leaf.kind != "discrete":
                continue
            for element in np.ndindex(leaf.shape):
                legal, column, low = next(masks), batch[(slice(None), *element)], leaf.low[element]
                is_legal = legal[np.arange(len(column)), column.astype(np.int64) - low]
                for row in np.flatnonzero(~is_legal & legal.any(1)):
                    column[row] = low + self._random.choice(np.flatnonzero(legal[row]))
        return actions


def _is_wider(leaf: Leaf, other: Leaf) -> bool:
    return bool((leaf.low < other.low).any() or (leaf.high > other.high).any())


def _same_values(first: Leaf, second: Leaf) -> bool:
    same_bounds = np.array_equal(first.low, second.low) and np.array_equal(first.high, second.high)
    return same_bounds and first.dtype == second.dtype

"""Where one env's spaces are not quite those of the run, its actions are brought within what it accepts."""

from collections.abc import Callable

import numpy as np

from oribi.envs.spaces.actions import clip_to_space
from oribi.envs.spaces.values import LARGEST_FLOAT
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.trees import Tree, leaves, map_tree

_WIDER_ACTIONS = (
    "an env's action space reaches beyond the bounds that the policy was trained in, so some of its actions are never "
    "taken."
)
_WIDER_OBSERVATIONS = "an env's observation space reaches beyond the bounds that the network is scaled to."
_UNSEEN_MASK = (
    "the env offers an action mask that the policy was trained without. Illegal choices are replaced by legal ones at "
    "random. To learn with the mask, start a new run."
)
SAME_ACTIONS = (
    "Give all the same action bounds, as with "
    "wrappers=[functools.partial(gymnasium.wrappers.RescaleAction, min_action=-1, max_action=1)]."
)


def refuse_beyond_first(own: Spec, first: Spec | None) -> None:
    """Raises if a copy or a task has actions, symbols or a mask that a policy for the run's first env would miss."""
    if first is None or first.differences(own):  # `ActionGuard` names those differences.
        return
    for path, leaf in own.named_leaves().items():
        firsts = first.named_leaves()[path]
        if (path.startswith("action") or firsts.role == "grid") and _is_wider(leaf, firsts):
            remedy = SAME_ACTIONS if path.startswith("action") else "Declare the widest bounds in all of them."
            raise OribiError(f"its {path} is {leaf}, which reaches beyond the first env's {firsts}. {remedy}")
    if own.mask_source and not first.mask_source:
        raise OribiError("it offers an action mask, and the first env offers none. Offer one in every env.")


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
        self._clips = not all(have_same_bounds(mine, runs) and mine.dtype == runs.dtype for mine, runs in pairs)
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
    bounds = np.clip([leaf.low, leaf.high, other.low, other.high], -LARGEST_FLOAT, LARGEST_FLOAT)
    low, high, others_low, others_high = bounds.astype(np.float32)
    return bool((low < others_low).any() or (high > others_high).any())


def have_same_bounds(first: Leaf, second: Leaf) -> bool:
    """Whether two leaves have the same bounds, but for the rounding of float32."""
    return not (_is_wider(first, second) or _is_wider(second, first))

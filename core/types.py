"""Nests of dicts and tuples, for code that may not import JAX.

What flows from envs to the learner.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Tree = Any


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to each leaf of `tree` and the matching parts of `others`. None is an empty nest."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: map_tree(function, part, *(other[key] for other in others)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        parts = [map_tree(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return function(tree, *others)


def named_leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its path as a user would index it, such as `observation['arm'][0]`."""
    if isinstance(tree, dict):
        for key in sorted(tree):
            yield from named_leaves(tree[key], f"{path}[{key!r}]")
    elif isinstance(tree, tuple):
        for index, part in enumerate(tree):
            yield from named_leaves(part, f"{path}[{index}]")
    elif tree is not None:
        yield path, tree


def leaves(tree: Tree) -> list[Any]:
    """The leaves, with those of a dict in the order of its sorted keys."""
    return [leaf for _, leaf in named_leaves(tree)]


Array = Any  # NumPy or JAX


class TimeStep(NamedTuple):
    """What a batch of envs shows after one step. Every array has the same leading axes.

    The step that ends an episode carries its final observation. The next one has `first` set, and the move
    between the two is no transition. An episode that was cut short is followed by `first` with no end before it.
    """

    observation: Tree
    reward: Array  # received on arriving here; 0 on a first step
    first: Array
    terminated: Array
    truncated: Array
    game_over: Array  # the score is final. An Atari life can end an episode without ending the game.
    action_mask: Array | None  # the legal choices of all discrete parts, side by side
    previous_action: Array  # float32: the index of each discrete choice, then each continuous value
    task: Array | None = None  # int32, where a run has several: the index of the env's in `Spec.tasks`


class Trajectory(NamedTuple):
    """B unrolls of T transitions. The last step of one unroll is the first of that env's next."""

    steps: TimeStep  # [T + 1, B, ...]
    extras: dict[str, Array]  # [T, B, ...]: what the agent recorded as it acted
    memory: Tree  # [B, ...]: the state before the first step

    @property
    def valid(self) -> Array:
        """[T, B]: true for transitions, false for resets and padding."""
        return ~self.steps.first[1:]

    @property
    def num_unrolls(self) -> int:
        """B."""
        return self.steps.first.shape[1]

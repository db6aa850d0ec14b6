"""Nests of dicts and tuples, for code that may not import JAX."""

from collections.abc import Callable, Iterator
from typing import Any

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

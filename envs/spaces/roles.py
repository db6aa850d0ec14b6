"""The user's word on what the parts of an observation are, in place of a guess."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from oribi.errors import OribiError, suggestion
from oribi.specs import Leaf, Role, Spec
from oribi.trees import Tree

WHOLE = "observation"


def with_roles(spec: Spec, roles: Mapping[str, Role]) -> Spec:
    """A part is named by its key, with dots between nested keys. An observation that has no parts is `WHOLE`."""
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

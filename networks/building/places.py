"""Where each part's weights lie in a model's parameters, and what users call those parts."""

from collections.abc import Iterable

from oribi.errors import OribiError, suggestion
from oribi.networks.building.part import CONSTANTS
from oribi.trees import Tree

Place = tuple[str, ...]  # ("weights", tower, role), ("parts", role) or NORMALIZER
NORMALIZER: Place = ("normalizer",)
NETWORK_NAMES = ("torso", "memory", "head", "policy", "value", "shared", "normalizer", "network")
_BELONGS_TO = {"projection": "memory", "further_outputs": "head"}


def by_place(params: Tree) -> dict[Place, Tree]:
    """The parameters, cut into those of each module."""
    towers = params["weights"].items()
    found: dict[Place, Tree] = {("weights", name, role): x for name, tower in towers for role, x in tower.items()}
    found |= {("parts", role): weights for role, weights in params.get("parts", {}).items()}
    return found | {NORMALIZER: params["normalizer"]}


def nest(pieces: dict[Place, Tree]) -> dict[str, Tree]:
    """The inverse of `by_place`, for all the places or some."""
    nested: dict[str, Tree] = {}
    for (*path, last), piece in pieces.items():
        level = nested
        for key in path:
            level = level.setdefault(key, {})
        level[last] = piece
    return nested


def name_of(place: Place) -> str:
    """Such as "torso", "value.torso" or "critics". Several places may have one."""
    role = place[-1].removesuffix(CONSTANTS)
    if place[0] != "weights":
        return role
    role = _BELONGS_TO.get(role, role)
    return role if place[1] == "shared" else f"{place[1]}.{role}"


def is_constant(place: Place) -> bool:
    """Whether it holds what no optimiser changes, such as statistics."""
    return place == NORMALIZER or place[-1].endswith(CONSTANTS)


def find(params: Tree, names: Iterable[str]) -> set[Place]:
    """The places of the parts with those names. "torso" is that of every tower, and "value" is all of one."""
    known: dict[str, set[Place]] = {}
    for place in by_place(params):
        for name in (name_of(place), *name_of(place).split(".")):
            known.setdefault(name, set()).add(place)
    for name in names:
        if name not in known:
            raise OribiError(
                f"There is no part {name!r}.{suggestion(name, known)} There are {', '.join(sorted(known))}."
            )
    return {place for name in names for place in known[name]}

"""The weights that a new run starts from in place of random ones: pretrained modules', and those of `init_from`."""

import contextlib
import os
from typing import Any

import jax
import numpy as np

from oribi.errors import OribiError
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage.loading import read_checkpoint
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.saving.checkpoints import Checkpoint, name_arrays
from oribi.networks import Network
from oribi.networks.building import places
from oribi.networks.building.places import Place
from oribi.networks.built_model import BuiltModel
from oribi.runtime.serving.policy import Policy, trained_model_of
from oribi.trees import Tree

Weights = dict[Place, Tree]
# Where a tower's weights may come from, if only one of the two networks has a separate value.
_OTHER_TOWER = {"shared": "policy", "policy": "shared", "value": "shared"}
# Presets differ in these, between agents and between releases, but weights are of no use under other values.
_MEANING_OF_WEIGHTS = ("activation", "convolution_activation", "normalize_layers")


def settings_of_first_weights(settings: RunSettings) -> dict[str, Any]:
    """The network's settings that must stay for the weights of `init_from` to act as they did."""
    given = settings.init_from
    if given is None:
        return {}
    if isinstance(given, Policy):
        network = dict(trained_model_of(given).model.network)
    elif isinstance(given, os.PathLike):
        network = dict(Network()) | RunFolder(given).read().network
    else:  # Plain params show no more than this.
        return {"normalize_layers": any(":torso:LayerNorm_0:" in name for name in _as_checkpoint(given).arrays)}
    return {name: network[name] for name in _MEANING_OF_WEIGHTS}


def first_weights(settings: RunSettings, model: BuiltModel) -> tuple[Weights, str | None]:
    """Those weights, and with `init_partial` a sentence that says which parts were taken."""
    shapes, account = places.by_place(model.param_shapes), None
    weights = {
        place: _fill(_as_checkpoint(places.nest({place: given})), place, shapes[place], "A pretrained module")
        for place, given in model.pretrained().items()
    }
    if settings.init_from is not None:
        source, whose = _read_source(settings)
        if settings.init_partial:
            taken = _fitting_parts(source, shapes)
            account = _account(taken, shapes, whose)
        else:
            taken = _all_parts(source, model, whose)
        weights |= taken
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(weights)):
        raise OribiError("The weights that the run would start from are not all finite.")
    _check_frozen_normalizer(model, weights)
    return weights, account


def _read_source(settings: RunSettings) -> tuple[Checkpoint, str]:
    given: Any = settings.init_from
    if isinstance(given, os.PathLike):
        folder = RunFolder(given)
        return read_checkpoint(folder, settings.init_checkpoint), f"The run at {folder.path}"
    return _as_checkpoint(given.params if isinstance(given, Policy) else given), "init_from"


def _as_checkpoint(params: Tree) -> Checkpoint:
    return Checkpoint({}, name_arrays({"params": jax.tree.map(np.asarray, params)}))


def _all_parts(source: Checkpoint, model: BuiltModel, whose: str) -> Weights:
    try:
        return places.by_place(source.fill({"params": model.param_shapes}, whose)["params"])
    except OribiError as error:
        raise OribiError(f"{error} Set init_partial to take just the parts that fit.") from None


def _fitting_parts(source: Checkpoint, shapes: dict[Place, Tree]) -> Weights:
    """A part is taken whole or not at all."""
    taken: Weights = {}
    for name in dict.fromkeys(map(places.name_of, shapes)):
        own = [place for place in shapes if places.name_of(place) == name]
        for find in (lambda place: place, _in_the_other_tower):
            with contextlib.suppress(OribiError):
                taken |= {place: _fill(source, find(place), shapes[place], "") for place in own}
                break
    return {place: weights for place, weights in taken.items() if jax.tree.leaves(weights)}


def _in_the_other_tower(place: Place) -> Place:
    return ("weights", _OTHER_TOWER[place[1]], place[2]) if place[0] == "weights" else place


def _fill(source: Checkpoint, place: Place, shapes: Tree, whose: str) -> Tree:
    """The source's arrays at that place, which must be just those of `shapes`."""
    path = ":".join(("params", *place))
    there = {name: x for name, x in source.arrays.items() if f"{name}:".startswith(f"{path}:")}
    filled = Checkpoint({}, there).fill(places.nest({("params", *place): shapes}), whose)
    for key in ("params", *place):
        filled = filled[key]
    return filled


def _account(taken: Weights, shapes: dict[Place, Tree], whose: str) -> str:
    if not taken:
        raise OribiError(f"{whose} has no part that fits this network.")
    names = list(dict.fromkeys(map(places.name_of, taken)))
    with_weights = dict.fromkeys(places.name_of(place) for place in shapes if jax.tree.leaves(shapes[place]))
    left = [name for name in with_weights if name not in names]
    return f"{whose} gives these parts: {', '.join(names)}. These start anew: {', '.join(left) or 'none'}."


def _check_frozen_normalizer(model: BuiltModel, weights: Weights) -> None:
    moments = weights.get(places.NORMALIZER)
    has_seen_data = moments and all(each["count"] > 0 for each in moments.values())
    if model.normalizer.active and places.NORMALIZER in model.frozen and not has_seen_data:
        raise OribiError(
            "The normaliser is frozen, as it is with a frozen torso, but has no statistics to keep. Set "
            "normalize_observations and normalize_images to false, or start from a run that has them."
        )

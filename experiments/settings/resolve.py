"""From the settings that the user gave to all of them: the user's first, then a stored run's, then the preset's."""

import inspect
from typing import Any

from oribi.agents import Agent
from oribi.envs.source import EnvSource
from oribi.experiments import presets
from oribi.experiments.settings.owners import Config
from oribi.networks import Network
from oribi.settings import fill_in
from oribi.specs import Spec
from oribi.trees import leaves

ByOwner = dict[str, dict[str, Any]]


def resolve(given: Config, stored: ByOwner | None, source: EnvSource, spec: Spec) -> Config:
    """`stored` is what a run that is being resumed passes on."""
    stored_run = stored["run"] if stored else {}
    name = given.run.preset or stored_run.get("preset") or presets.env_family(source, spec)
    has_images = any(leaf.role == "image" for leaf in leaves(spec.observation))
    table = presets.preset_table(name, type(given.agent), memory=given.network.memory != "none", images=has_images)
    run = fill_in(given.run, table | {"preset": name} | stored_run)
    if stored:  # A setting that is newer than the run keeps its default, which is how the run was trained.
        return Config(fill_in(given.agent, stored["agent"]), fill_in(given.network, stored["network"]), run)
    agent = fill_in(given.agent, _without(table, _declared_by_the_user(given.agent)))
    network = fill_in(given.network, _without(table, _implied_by(given.network)))
    return Config(agent, network, run)


def _without(table: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}


def _declared_by_the_user(agent: Agent) -> set[str]:
    """Settings that a user's class declares keep its defaults under every preset."""
    own_classes = [kind for kind in type(agent).__mro__ if not presets.is_built_in(kind)]
    return {name for kind in own_classes for name in inspect.get_annotations(kind)}


def _implied_by(network: Network) -> set[str]:
    """Settings with which a preset would override what the user has built."""
    names = set()
    if network.model_fields_set & {"torso", "convolutions"}:
        names |= {"torso", "convolutions"}
    has_own_modules = network.head or not isinstance(network.torso, str) or not isinstance(network.memory, str)
    if has_own_modules:
        names.add("separate_value")
    return names

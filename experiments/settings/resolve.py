"""From the settings that the user gave to all of them: the user's first, then a stored run's, then the preset's."""

import inspect
from typing import Any

from oribi.agents import Agent
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments import presets
from oribi.experiments.settings.owners import Config
from oribi.networks import Network
from oribi.networks.building.bridge import brings_weights
from oribi.networks.needs import Needs
from oribi.schedules import Schedule
from oribi.settings import fill_in, given_values
from oribi.specs import Spec
from oribi.trees import leaves

ByOwner = dict[str, dict[str, Any]]


def resolve(
    given: Config, stored: ByOwner | None, source: EnvSource, spec: Spec, of_first_weights: dict[str, Any] | None = None
) -> Config:
    """`stored` is what a run that is being resumed passes on. `of_first_weights` come before the preset's network."""
    stored_run = stored["run"] if stored else {}
    name = given.run.preset or stored_run.get("preset") or presets.env_family(source, spec)
    has_images = any(leaf.role == "image" for leaf in leaves(spec.observation))
    table = presets.preset_table(name, type(given.agent), memory=given.network.memory != "none", images=has_images)
    run = fill_in(given.run, table | {"preset": name} | stored_run)
    if "num_envs" not in stored_run or "num_envs" in given.run.model_fields_set:
        run = run.replace(num_envs=source.fit_num_envs(run.num_envs, "num_envs" in given.run.model_fields_set))
        if run.actors and "actors" not in given.run.model_fields_set:
            run = run.replace(actors=min(run.actors, run.num_envs // source.width))
    if stored:  # A setting that is newer than the run keeps its default, which is how the run was trained.
        return Config(fill_in(given.agent, stored["agent"]), fill_in(given.network, stored["network"]), run)
    for_the_agent = _without(table, _declared_by_the_user(given.agent))
    if isinstance(given.agent.learning_rate, Schedule):  # It is meant as it stands.
        for_the_agent["anneal_learning_rate"] = False
    for_the_network = _without(table, _implied_by(given.network, given.run.init_from is not None))
    if of_first_weights:  # Plain params do not name their activation, but most likely had it from this preset.
        normalize_layers = of_first_weights["normalize_layers"]
        is_the_presets = "normalize_layers" not in given.network.model_fields_set
        for_the_network |= presets.usual_activation(name, table, normalize_layers) if is_the_presets else {}
        for_the_network |= of_first_weights
    return Config(fill_in(given.agent, for_the_agent), fill_in(given.network, for_the_network), run)


def meet_needs(given: Network, resolved: Network, agent: Agent, needs: Needs) -> Network:
    """The network with the settings that the agent requires. They win over the preset's, but not over the user's."""
    if not isinstance(needs, Needs):
        raise OribiError(f"{type(agent).__name__}.network_needs returned {needs!r}. Return oribi.agents.Needs(...).")
    required = Network(**needs.settings)
    for name, value in given_values(required).items():
        if name in given.model_fields_set and getattr(given, name) != value:
            raise OribiError(
                f"{type(agent).__name__} needs a network with {name}={value!r} here, but it was given "
                f"{getattr(given, name)!r}. Leave {name} out."
            )
    overridden = {"torso", "convolutions"} if required.model_fields_set & {"torso", "convolutions"} else set()
    return fill_in(required, _without(given_values(resolved), overridden - given.model_fields_set))


def _without(table: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}


def _declared_by_the_user(agent: Agent) -> set[str]:
    """Settings that a user's class declares keep its defaults under every preset."""
    own_classes = [kind for kind in type(agent).__mro__ if not presets.is_built_in(kind)]
    return {name for kind in own_classes for name in inspect.get_annotations(kind)}


def _implied_by(network: Network, has_init_from: bool) -> set[str]:
    """Settings with which a preset would override what the user has built."""
    names = set()
    if network.model_fields_set & {"torso", "convolutions"}:
        names |= {"torso", "convolutions"}
    has_own_modules = network.head or not isinstance(network.torso, str) or not isinstance(network.memory, str)
    if has_own_modules:
        names.add("separate_value")
    has_frozen_input = any(name.endswith(("torso", "normalizer", "policy", "value")) for name in network.frozen)
    if brings_weights(network.torso) or (has_frozen_input and not has_init_from):  # It expects raw inputs.
        names |= {"normalize_observations", "normalize_images"}
    return names

"""From the settings that the user gave to all of them: the user's first, then a stored run's, then the preset's."""

import inspect
from collections.abc import Container
from typing import Any

from oribi.agents import Agent, Impala
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments import presets
from oribi.experiments.settings import sizes
from oribi.experiments.settings.owners import Config
from oribi.networks import Network
from oribi.networks.building.bridge import brings_weights
from oribi.networks.needs import Needs
from oribi.runtime.blame import blaming
from oribi.schedules import Schedule
from oribi.settings import Settings, fill_in, given_values
from oribi.specs import Spec

ByOwner = dict[str, dict[str, Any]]


def resolve(
    given: Config,
    stored: ByOwner | None,
    source: EnvSource,
    spec: Spec,
    carried: dict[str, Any] | None = None,
    *,
    hosts: int = 1,
    alone: bool = True,
) -> Config:
    """`stored` is what a run that is being resumed passes on, and `carried` is the network of `init_from`.

    A run that is not `alone` shares its devices with others, and is not divided among them.
    """
    stored_run, carried = stored["run"] if stored else {}, carried or {}
    name = given.run.preset or stored_run.get("preset") or presets.env_family(source, spec)
    memory = given.network.memory if "memory" in given.network.model_fields_set else carried.get("memory")
    table = presets.table_for(name, type(given.agent), spec, memory=memory not in (None, "none"))
    run, of_the_run = fill_in(given.run, table | {"preset": name} | stored_run), given.run.model_fields_set
    shards = (run.devices or 1) if source.is_pure and run.jit and alone else 1
    actors = given.run.remote_actors or given.run.actors or 1
    if "num_envs" in of_the_run:
        run = run.replace(num_envs=source.fit_num_envs(run.num_envs, True))
    elif not stored:
        run = run.replace(num_envs=sizes.fit_num_envs(run, actors, source, hosts, shards))
    if stored:  # A setting that is newer than the run keeps its default, which is how the run was trained.
        agent, network = fill_in(given.agent, stored["agent"]), fill_in(given.network, stored["network"])
        return Config(agent, network, sizes.fit_actors(run, of_the_run | set(stored_run), source, hosts))

    declared = _declared_by_the_user(given.agent)
    chosen = given.agent.model_fields_set | declared
    presets.check_suits(name, table, type(given.agent), source, spec, "clip_rewards" in chosen)
    for_the_agent = _without(table, declared | (set() if _may_lean(given, spec) else {"lean_steps"}))
    if isinstance(given.agent.learning_rate, Schedule):  # It is meant as it stands.
        for_the_agent["anneal_learning_rate"] = False
    agent = fill_in(given.agent, for_the_agent)
    with blaming(agent):
        agent = sizes.fit_batches(agent, chosen, hosts, shards)
        may_lower_envs = "num_envs" not in of_the_run and not source.is_one_object
        unit = hosts * shards * actors * source.width * max(1, len(source.tasks))
        agent, run = sizes.fit_replay(agent, run, chosen, may_lower_envs, unit)
    network = fill_in(given.network, _for_the_network(given, table, carried))
    return Config(agent, network, sizes.fit_actors(run, of_the_run, source, hosts))


def refuse_newer_settings(given: Settings, stored: Container[str]) -> None:
    """Raises if a setting that a stored run did not have is given another value than the default that it ran with."""
    for name, value in given_values(given).items():
        field = type(given).model_fields[name]
        default = value if field.is_required() else field.get_default(call_default_factory=True)
        if name not in stored and value != default:
            raise OribiError(
                f"The stored run is older than the setting {name}, and was trained as with {default!r}. To resume it, "
                f"leave {name} out. For a new run choose another out, with init_from to keep its weights."
            )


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


def _may_lean(given: Config, spec: Spec) -> bool:
    """Leaning would overwrite trained weights, and a loss of the user's would not apply it."""
    modules = given.network.torso, given.network.memory
    has_weights = given.run.init_from is not None or any(map(brings_weights, modules))
    return not (has_weights or spec.continuous_size) and type(given.agent).loss is Impala.loss


def _for_the_network(given: Config, table: dict[str, Any], carried: dict[str, Any]) -> dict[str, Any]:
    """The preset's and the carried settings, without those that would override what the user has built."""
    network = given.network
    if network.head or not isinstance(network.torso, str) or not isinstance(network.memory, str):
        table = _without(table, {"separate_value"})
    if any(name.startswith(("policy", "value")) for name in network.frozen):
        table = table | {"separate_value": True}
    normalizers = {"normalize_observations", "normalize_images"}
    has_frozen_input = any(name.endswith(("torso", "normalizer", "policy", "value")) for name in network.frozen)
    if brings_weights(network.torso) or (has_frozen_input and given.run.init_from is None):  # It expects raw inputs.
        table = _without(table, normalizers)
        carried = _without(carried, normalizers) if given.run.init_partial else carried
    torso = {"torso", "convolutions"}
    return _without(table | carried, torso if network.model_fields_set & torso else set())

"""From a run that is set up to its record, and from a record back to settings."""

from pathlib import Path
from typing import Any

import jax

import oribi
from oribi.errors import OribiError
from oribi.experiments.settings.owners import Config
from oribi.experiments.settings.run import OF_THE_MACHINE, RunSettings
from oribi.experiments.storage.record import FORMAT_VERSION, Record
from oribi.experiments.storage.recording.agent_records import name_agent
from oribi.experiments.storage.recording.captures import describe_object
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.recording.env_arguments import UNSTORABLE, is_complete, plain_json
from oribi.experiments.storage.recording.module_records import describe_value, rebuild_value
from oribi.experiments.storage.trust import Trust, is_own_run
from oribi.networks import Network
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.serving.policy import Policy
from oribi.runtime.serving.serving import Serving
from oribi.settings import fill_in
from oribi.specs import Spec

_MODULE_SETTINGS = ("torso", "memory", "head")
_STORED_WITH_THE_ENV = ("env_kwargs", "wrappers", "backend", "atari_protocol")


def describe_run(config: Config, given: set[str], env: dict[str, Any], serving: Serving, layout: Layout) -> Record:
    """The record of a run with these resolved settings.

    `given` has the full names of the settings that the user chose, and `env` is from `describe_env`.
    """
    network, placement, model = config.network, layout.placement, serving.model
    run = {name: value for name, value in config.run if name not in _STORED_WITH_THE_ENV}
    modules = {"torso": network.torso, "memory": network.memory, "head": model.tower.head if network.head else None}
    record = {
        "format_version": FORMAT_VERSION,
        "oribi_version": oribi.__version__,
        "algorithm": type(config.agent).__name__,
        "outputs": model.outputs,
        "needs": {"width": model.needs.width, "further_outputs": model.needs.further_outputs},
        "policy_agent": name_agent(serving.agent),
        "agent": {name: x if is_complete(plain_json(x)) else describe_object(x) for name, x in config.agent},
        "network": dict(network) | {name: describe_value(part) for name, part in modules.items()},
        **env,
        "run": run | {"init_from": _describe_init_from(config.run.init_from)},
        "given": sorted(given),
        "hardware": {
            "hosts": layout.hosts.count,
            "cores": usable_cores(),
            "devices": len({*placement.learner, *placement.actors}),
            "device": placement.learner[0].device_kind,
        },
        "spaces": model.spec.to_json(),
    }
    return Record.model_validate(plain_json(record))


def stored_spec(stored: Record) -> Spec | None:
    """The run's spaces, or None if they are damaged."""
    try:
        return Spec.from_json(stored.spaces)
    except (LookupError, TypeError, ValueError):
        return None


def _describe_init_from(given: Any) -> Any:
    """Weights are known by their hash, so that reports can tell such runs apart."""
    if given is None or isinstance(given, Path):
        return given
    params = given.params if isinstance(given, Policy) else given
    return {UNSTORABLE: "weights", "digest": digest(jax.tree.leaves(params))}


def inherited_settings(stored: Record, given: RunSettings) -> dict[str, dict[str, Any]]:
    """What a resumed run takes from its record, by owner. Modules and other objects must be passed again."""

    def plain_values(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if not isinstance(value, dict) and is_complete(value)}

    if stored.run.get("wandb_project") and "wandb_project" not in given.model_fields_set and not is_own_run(stored):
        raise OribiError(
            f"The run sends its metrics to the Weights & Biases project {stored.run['wandb_project']!r}, which is not "
            "done on a run's word alone. Give wandb_project again, or set it to none."
        )
    run = {name: value for name, value in stored.run.items() if name not in OF_THE_MACHINE}
    if isinstance(run.get("init_from"), dict):
        del run["init_from"]
    return {"agent": plain_values(stored.agent), "network": plain_values(stored.network), "run": run}


def stored_network(stored: Record, given: Network | None, trust: Trust) -> Network:
    """The run's network. Settings of `given` replace the stored ones."""
    given = given or Network()
    settings = dict(stored.network)
    for name in _MODULE_SETTINGS:
        if name not in given.model_fields_set:
            try:
                settings[name] = rebuild_value(settings[name], trust)
            except (OribiError, TypeError, ValueError) as error:
                raise OribiError(
                    f"The run's {name} cannot be rebuilt: {error}. Pass network=oribi.Network({name}=...) to load."
                ) from None
    if head := settings["head"]:  # The record holds the head itself, and the setting is a function that makes it.
        settings["head"] = lambda num_outputs: head
    return fill_in(given, settings)

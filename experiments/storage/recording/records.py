"""The contents of settings.json."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

import oribi
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments.settings.owners import Config
from oribi.experiments.settings.run import OF_THE_MACHINE
from oribi.experiments.storage.recording.agent_records import name_agent
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.recording.env_arguments import describe_arguments
from oribi.experiments.storage.recording.module_records import UNSTORABLE, describe_value, is_complete, rebuild_value
from oribi.experiments.storage.recording.recipes import describe_wrappers
from oribi.experiments.storage.run_folder import FORMAT_VERSION
from oribi.networks import Network
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.serving.policy import Policy
from oribi.runtime.serving.serving import Serving
from oribi.settings import fill_in
from oribi.specs import Spec

Record = dict[str, Any]
_MODULE_SETTINGS = ("torso", "memory", "head")
_STORED_WITH_THE_ENV = ("env_kwargs", "wrappers", "backend", "atari_protocol")


def describe_run(config: Config, given: set[str], source: EnvSource, serving: Serving, layout: Layout) -> Record:
    """The record of a run with these resolved settings. `given` has the full names of those that the user chose."""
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
        "agent": dict(config.agent),
        "network": dict(network) | {name: describe_value(part) for name, part in modules.items()},
        "env": _describe_env(source),
        "env_kwargs": source.kwargs,
        "env_data": describe_arguments(source.kwargs),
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
    try:
        return json.loads(json.dumps(record, default=_plain, skipkeys=True))
    except ValueError as error:  # as for a list that contains itself
        raise OribiError(f"The settings cannot be stored: {error}.") from None


def _describe_env(source: EnvSource) -> Record:
    env: Record = {"name": source.name, "backend": source.backend, "atari_protocol": source.atari_protocol}
    if source.wrappers:
        env["wrappers"] = describe_wrappers(source.wrappers)
    if source.width > 1:
        env["width"] = source.width
    return env


def stored_spec(stored: Record) -> Spec | None:
    """The run's spaces, or None if they are damaged."""
    try:
        return Spec.from_json(stored["spaces"])
    except (LookupError, TypeError, ValueError):
        return None


def _describe_init_from(given: Any) -> Any:
    """Weights are known by their hash, so that reports can tell such runs apart."""
    if given is None or isinstance(given, Path):
        return given
    params = given.params if isinstance(given, Policy) else given
    return {UNSTORABLE: "weights", "digest": digest(jax.tree.leaves(params))}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, Path) else {UNSTORABLE: type(value).__qualname__}


def inherited_settings(stored: Record) -> dict[str, dict[str, Any]]:
    """What a resumed run takes from its record, by owner. Modules and other objects must be passed again."""

    def plain_values(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if not isinstance(value, dict) and is_complete(value)}

    run = {name: value for name, value in stored["run"].items() if name not in OF_THE_MACHINE}
    if isinstance(run.get("init_from"), dict):
        del run["init_from"]
    return {"agent": plain_values(stored["agent"]), "network": plain_values(stored["network"]), "run": run}


def stored_network(stored: Record, given: Network | None, untrusted: Path) -> Network:
    """The run's network. Settings of `given` replace the stored ones. No code is imported from `untrusted`."""
    given = given or Network()
    settings = dict(stored["network"])
    for name in _MODULE_SETTINGS:
        if name not in given.model_fields_set:
            try:
                settings[name] = rebuild_value(settings[name], untrusted)
            except (OribiError, TypeError, ValueError) as error:
                raise OribiError(
                    f"The run's {name} cannot be rebuilt: {error}. Pass network=oribi.Network({name}=...) to load."
                ) from None
    if head := settings["head"]:  # The record holds the head itself, and the setting is a function that makes it.
        settings["head"] = lambda num_outputs: head
    return fill_in(given, settings)

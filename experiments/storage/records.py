"""The contents of settings.json."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import oribi
from oribi.errors import OribiError
from oribi.experiments.settings.run import FIXED_FOR_A_RUN, RunSettings
from oribi.experiments.storage.module_records import UNSTORABLE, describe_value, rebuild_value
from oribi.experiments.storage.run_folder import FORMAT_VERSION
from oribi.networks import Network
from oribi.runtime.blueprint import Blueprint
from oribi.runtime.placement import usable_cores
from oribi.settings import fill_in

_MODULE_SETTINGS = ("torso", "memory", "head")


def describe_run(blueprint: Blueprint, settings: RunSettings, given: set[str]) -> dict[str, Any]:
    source, model = blueprint.source, blueprint.model
    head = model.head if model.network.head else None
    modules = {"torso": model.network.torso, "memory": model.network.memory, "head": head}
    record = {
        "format_version": FORMAT_VERSION,
        "oribi_version": oribi.__version__,
        "algorithm": type(blueprint.agent).__name__,
        "outputs": model.outputs,
        "agent": dict(blueprint.agent),
        "network": dict(model.network) | {name: describe_value(part) for name, part in modules.items()},
        "env": {"name": source.name, "backend": source.backend, "atari_protocol": source.atari_protocol},
        "env_kwargs": source.kwargs,
        "run": {name: value for name, value in settings if name not in ("env_kwargs", "backend", "atari_protocol")},
        "given": sorted(given),
        "hardware": {
            "hosts": blueprint.hosts.count,
            "cores": usable_cores(),
            "devices": len({*blueprint.placement.learner, *blueprint.placement.actors}),
            "device": blueprint.placement.learner[0].device_kind,
        },
        "spaces": model.spec.to_json(),
    }
    return json.loads(json.dumps(record, default=_plain, skipkeys=True))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, Path) else {UNSTORABLE: type(value).__qualname__}


def is_complete(stored: Any) -> bool:
    """Whether nothing in it had to be left out because it was not data."""
    return f'"{UNSTORABLE}":' not in json.dumps(stored)


def reusable_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """The stored agent's and network's settings, apart from objects that the user must pass again."""
    settings = stored["agent"] | stored["network"]
    return {name: value for name, value in settings.items() if not isinstance(value, dict) and is_complete(value)}


def stored_network(stored: dict[str, Any], given: Network | None) -> Network:
    """The run's network. Settings of `given` replace the stored ones."""
    settings = dict(stored["network"])
    for name in _MODULE_SETTINGS:
        if not (given and name in given.model_fields_set):
            try:
                settings[name] = rebuild_value(settings[name])
            except (OribiError, TypeError) as error:
                raise OribiError(
                    f"The run's {name} cannot be rebuilt: {error}. Pass network=oribi.Network({name}=...) to load."
                ) from None
    if head := settings["head"]:
        settings["head"] = lambda _: head
    return fill_in((given or Network()), settings)


def refuse_conflicts(stored: dict[str, Any], wanted: dict[str, Any], settings: RunSettings) -> None:
    def decisive(record: dict[str, Any]) -> dict[str, Any]:
        run = {name: record["run"][name] for name in FIXED_FOR_A_RUN}
        env = {"env" if name == "name" else name: value for name, value in record["env"].items()}
        agent = record["agent"] if stored["algorithm"] == wanted["algorithm"] else {}
        return (
            {"algorithm": record["algorithm"], "env_kwargs": record["env_kwargs"]}
            | env
            | agent
            | record["network"]
            | run
        )

    before, now = decisive(stored), decisive(wanted)
    # A setting that is newer than the run has no stored value to disagree with.
    differences = [
        f"{name}: {before[name]!r} there, {now[name]!r} here"
        for name in before
        if before[name] != now.get(name, before[name])
    ]
    if not differences and stored["spaces"] != wanted["spaces"]:
        differences = ["the env's spaces have changed"]
    if differences:
        raise OribiError(
            f"{settings.out} holds a run with other settings:\n  " + "\n  ".join(differences) + "\n"
            "To resume it, use its settings. For a new run choose another out, with init_from to keep its weights."
        )

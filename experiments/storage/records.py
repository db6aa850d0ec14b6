"""The contents of settings.json."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import oribi
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments.settings.owners import Config, flatten
from oribi.experiments.settings.run import FIXED_FOR_A_RUN
from oribi.experiments.storage.module_records import UNSTORABLE, describe_value, rebuild_value
from oribi.experiments.storage.run_folder import FORMAT_VERSION
from oribi.networks import Network
from oribi.networks.built_model import BuiltModel
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.machine import usable_cores
from oribi.settings import fill_in

Record = dict[str, Any]
_MODULE_SETTINGS = ("torso", "memory", "head")


def describe_run(config: Config, given: set[str], source: EnvSource, model: BuiltModel, layout: Layout) -> Record:
    """The record of a run with these resolved settings. `given` has the full names of those that the user chose."""
    network, placement = config.network, layout.placement
    modules = {"torso": network.torso, "memory": network.memory, "head": model.head if network.head else None}
    record = {
        "format_version": FORMAT_VERSION,
        "oribi_version": oribi.__version__,
        "algorithm": type(config.agent).__name__,
        "outputs": model.outputs,
        "agent": dict(config.agent),
        "network": dict(network) | {name: describe_value(part) for name, part in modules.items()},
        "env": {"name": source.name, "backend": source.backend, "atari_protocol": source.atari_protocol},
        "env_kwargs": source.kwargs,
        "run": {name: value for name, value in config.run if name not in ("env_kwargs", "backend", "atari_protocol")},
        "given": sorted(given),
        "hardware": {
            "hosts": layout.hosts.count,
            "cores": usable_cores(),
            "devices": len({*placement.learner, *placement.actors}),
            "device": placement.learner[0].device_kind,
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


def inherited_settings(stored: Record) -> dict[str, dict[str, Any]]:
    """What a resumed run takes from its record, by owner. Modules and other objects must be passed again."""

    def plain_values(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if not isinstance(value, dict) and is_complete(value)}

    run = {name: stored["run"][name] for name in (*FIXED_FOR_A_RUN, "steps")}
    return {"agent": plain_values(stored["agent"]), "network": plain_values(stored["network"]), "run": run}


def stored_network(stored: Record, given: Network | None) -> Network:
    """The run's network. Settings of `given` replace the stored ones."""
    given = given or Network()
    settings = dict(stored["network"])
    for name in _MODULE_SETTINGS:
        if name not in given.model_fields_set:
            try:
                settings[name] = rebuild_value(settings[name])
            except (OribiError, TypeError) as error:
                raise OribiError(
                    f"The run's {name} cannot be rebuilt: {error}. Pass network=oribi.Network({name}=...) to load."
                ) from None
    if head := settings["head"]:  # The record holds the head itself, and the setting is a function that makes it.
        settings["head"] = lambda num_outputs: head
    return fill_in(given, settings)


def refuse_conflicts(stored: Record, wanted: Record, folder: Path | None) -> None:
    """Raises if the run in the folder cannot go on as the wanted one, and shows how they differ."""

    def decisive(record: Record) -> dict[str, Any]:
        env = record["env"]
        run = {"algorithm": record["algorithm"], "env": env["name"], "env_kwargs": record["env_kwargs"]}
        run |= {name: env[name] for name in ("backend", "atari_protocol")}
        run |= {name: record["run"][name] for name in FIXED_FOR_A_RUN}
        agent = record["agent"] if stored["algorithm"] == wanted["algorithm"] else {}
        return flatten({"agent": agent, "network": record["network"], "run": run}, wanted["agent"])

    before, now = decisive(stored), decisive(wanted)
    # A setting that only one of them has is newer or older than the run, and has no value to disagree with.
    changed = [name for name in before if name in now and before[name] != now[name]]
    differences = [f"{name}: {before[name]!r} there, {now[name]!r} here" for name in changed]
    if not differences and stored["spaces"] != wanted["spaces"]:
        differences = ["the env's spaces have changed"]
    if differences:
        raise OribiError(
            f"{folder} holds a run with other settings:\n  " + "\n  ".join(differences) + "\n"
            "To resume it, use its settings. For a new run choose another out, with init_from to keep its weights."
        )

"""What a sweep file lists: its agents, envs and seeds, and the settings that it varies."""

from typing import Any

from oribi.envs.backends.tasks.source import SEPARATOR
from oribi.envs.suites import SUITES
from oribi.errors import OribiError, suggestion
from oribi.experiments.settings.run import RunSettings

OWN_KEYS = ("agents", "envs", "seeds", "vary", "name", "hold_preset")


def read_axes(table: dict[str, Any]) -> tuple[list[str], list[str], list[int]]:
    """A table's agents, envs and seeds."""
    return _names(table, "agents", "impala"), _envs(table), _seeds(table.get("seeds", [0]))


def read_varied(top: dict[str, Any], group: dict[str, Any]) -> dict[str, list[Any]]:
    """A setting that a group fixes is no longer varied in that group."""
    varied: dict[str, list[Any]] = {}
    for layer in (top, group):
        if not isinstance(table := layer.get("vary", {}), dict):
            raise OribiError("vary is a table: write [vary], and below it lines such as learning_rate = [1e-3, 3e-4].")
        fixed = {name.replace("-", "_") for name in layer}
        varied = {name: values for name, values in varied.items() if name not in fixed}
        for spelling, values in table.items():
            if (name := spelling.replace("-", "_")) in OWN_KEYS:
                raise OribiError(f"{name} stands under [vary]. Move it above that table.")
            if not (values and isinstance(values, list)):
                raise OribiError(f"{name} stands under [vary], so it takes a list of values. To fix it, move it above.")
            if name in fixed:
                raise OribiError(f"{name} is both set and varied. Keep one.")
            varied[name] = values
    return varied


def _names(table: dict[str, Any], key: str, example: str) -> list[str]:
    names = [table[key]] if isinstance(table.get(key), str) else table.get(key)
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        misspelt = [found for found in table if suggestion(found, [key]) and found not in OWN_KEYS]
        instead = f", rather than {misspelt[0]}" if misspelt else ""
        raise OribiError(f'List the {key}, as in {key} = ["{example}"]{instead}.')
    return names


def _envs(table: dict[str, Any]) -> list[str]:
    """Each is the env of a run. A suite stands for a run on each of its envs, and an inner list for one on them all."""
    listed = table.get("envs")
    if not (listed and isinstance(listed, list)):
        listed = _names(table, "envs", "CartPole-v1")
    envs = []
    for entry in listed:
        names = _names({"envs": entry}, "envs", "CartPole-v1")
        envs += [SEPARATOR.join(names)] if isinstance(entry, list) else SUITES.get(entry.lower(), names)
    return envs


def _seeds(seeds: Any) -> list[int]:
    if not (seeds and isinstance(seeds, list)):
        raise OribiError(f"seeds = {seeds!r} is not a list of seeds. Write them out, as in seeds = [0, 1, 2].")
    return [RunSettings(seed=seed).seed for seed in seeds]

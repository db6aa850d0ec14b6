"""From a sweep file to a list of `oribi train` commands, each with a folder of its own."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oribi.envs.lookup import find_env
from oribi.errors import OribiError, suggestion
from oribi.experiments.cli.commands import build_agent_and_network, setting_groups
from oribi.experiments.reports import atari57
from oribi.experiments.settings import arguments
from oribi.experiments.settings.run import RunSettings

SUITES = {
    "atari-57": list(atari57.references()),
    "atari-5": [f"{game}-v5" for game in ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert")],
    "classic-control": ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"],
    "mujoco": [f"{body}-v4" for body in ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d")],
}
MOST_RUNS = 100_000
_LONGEST_NAME = 120
_OWN_KEYS = ("agents", "envs", "seeds", "vary", "name")
_NOT_FOR_ONE_RUN = {
    "agent": "Write agents = [...].",
    "env": "Write envs = [...].",
    "seed": "Write seeds = [...].",
    "out": "Set it once, at the top of the file.",
    **dict.fromkeys(("coordinator", "num_hosts", "rank"), "Each run of a sweep has one host."),
}


@dataclasses.dataclass(frozen=True)
class Job:
    seed: int
    folder: Path
    words: list[str]  # what follows `oribi train`, apart from --out


def read_sweep(path: str, out: str | None = None) -> tuple[Path, list[Job]]:
    """The sweep's folder and its runs, in an order that depends on the file alone. All settings are checked."""
    top = arguments.read_config(path)
    try:
        own_out = top.pop("out", f"runs/{Path(path).stem}")
        if not isinstance(own_out, str):
            raise OribiError(f"out must be a folder's name in quotes, but it is {own_out!r}.")
        root, groups = Path(out or own_out).expanduser(), top.pop("group", [{}])
        if not (isinstance(groups, list) and all(isinstance(group, dict) for group in groups)):
            raise OribiError("Begin each group with [[group]], in double brackets.")
        jobs: dict[str, Job] = {}
        for group in groups:
            for job in _expand(root, top, group, MOST_RUNS - len(jobs)):
                if jobs.setdefault(str(job.folder).casefold(), job) is not job:
                    raise OribiError(
                        f'Two runs would share {job.folder}. Remove the repeat, or give its group a name = "...".'
                    )
    except OribiError as error:
        raise OribiError(f"{path}: {error}") from None
    # Seeds come last, so that an unfinished sweep has something to say about every cell.
    return root, sorted(jobs.values(), key=lambda job: job.seed)


def _expand(root: Path, top: dict[str, Any], group: dict[str, Any], room: int) -> Iterator[Job]:
    merged = top | group
    agents = _names(merged, "agents", "impala")
    envs = [env for name in _names(merged, "envs", "CartPole-v1") for env in SUITES.get(name.lower(), [name])]
    seeds, varied = _seeds(merged.get("seeds", [0])), _varied(top, group)
    if len(agents) * len(envs) * len(seeds) * math.prod(map(len, varied.values())) > room:
        raise OribiError(f"A sweep may have up to {MOST_RUNS:,} runs. Split this one.")
    variants = []
    for agent, values in itertools.product(agents, itertools.product(*varied.values())):
        choice = dict(zip(varied, values, strict=True))
        settings, checked = _settings(agent, [top, group, choice])
        parts = [agent.lower(), *([merged["name"]] if "name" in merged else [])]
        parts += [f"{name}={_as_text(settings[name])}" for name in sorted(choice)]
        variants.append((agent, _folder_name(",".join(map(str, parts))), _flags(settings)))
        for env in envs:
            _check_env(env, checked)
    for seed, env, (agent, label, flags) in itertools.product(seeds, envs, variants):
        folder = root / _folder_name(env) / label / f"seed{seed}"
        yield Job(seed, folder, [agent, f"--env={env}", f"--seed={seed}", *flags])


def _names(table: dict[str, Any], key: str, example: str) -> list[str]:
    names = [table[key]] if isinstance(table.get(key), str) else table.get(key)
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        near = [found for found in table if suggestion(found, [key]) and found not in _OWN_KEYS]
        raise OribiError(f'List the {key}, as in {key} = ["{example}"]{f", rather than {near[0]}" if near else ""}.')
    return names


def _seeds(seeds: Any) -> list[int]:
    if not (seeds and isinstance(seeds, list)):
        raise OribiError(f"seeds = {seeds!r} is not a list of seeds. Write them out, as in seeds = [0, 1, 2].")
    return [RunSettings(seed=seed).seed for seed in seeds]


def _varied(top: dict[str, Any], group: dict[str, Any]) -> dict[str, list[Any]]:
    """A setting that a group fixes is no longer varied in that group."""
    varied: dict[str, list[Any]] = {}
    for layer in (top, group):
        if not isinstance(table := layer.get("vary", {}), dict):
            raise OribiError("vary is a table: write [vary], and below it lines such as learning_rate = [1e-3, 3e-4].")
        fixed = {name.replace("-", "_") for name in layer}
        varied = {name: values for name, values in varied.items() if name not in fixed}
        for spelling, values in table.items():
            if (name := spelling.replace("-", "_")) in _OWN_KEYS:
                raise OribiError(f"{name} stands under [vary]. Move it above that table.")
            if not (values and isinstance(values, list)):
                raise OribiError(f"{name} stands under [vary], so it takes a list of values. To fix it, move it above.")
            if name in fixed:
                raise OribiError(f"{name} is both set and varied. Keep one.")
            varied[name] = values
    return varied


def _settings(agent: str, layers: list[dict[str, Any]]) -> tuple[dict[str, Any], RunSettings]:
    """Later layers win. Values come back as validated, so that 1e6 and 1000000 name the same run."""
    groups = setting_groups(agent)
    settings: dict[str, Any] = {}
    for layer in layers:
        own = {key: value for key, value in layer.items() if key not in _OWN_KEYS}
        _refuse_reserved({key: value for key, value in own.items() if not isinstance(value, dict)})
        for values in arguments.sort_into_groups(own, groups, others=(*_OWN_KEYS, "group")).values():
            _refuse_reserved(values)
            if all(isinstance(table.get("env_kwargs"), dict) for table in (settings, values)):
                values["env_kwargs"] = settings["env_kwargs"] | values["env_kwargs"]
            settings |= values
    for name, value in settings.items():
        if isinstance(value, list) and not arguments.takes_a_list(name, groups):
            raise OribiError(f"{name} takes one value. To try several, put it under [vary].")
    grouped = arguments.sort_into_groups(settings, groups)
    built, network = build_agent_and_network(groups, grouped["agent"], grouped["network"])
    checked = RunSettings(**grouped["run"])
    validated = dict(checked) | dict(network) | dict(built)
    as_typed = {name: value for name, value in settings.items() if isinstance(value, str) and ":" in value}
    return {name: validated[name] for name in settings} | as_typed, checked


def _refuse_reserved(settings: dict[str, Any]) -> None:
    for name in settings.keys() & _NOT_FOR_ONE_RUN.keys():
        raise OribiError(f"{name} does not belong there. {_NOT_FOR_ONE_RUN[name]}")


def _check_env(env: str, settings: RunSettings) -> None:
    try:
        find_env(env, settings.env_kwargs, settings.backend, settings.atari_protocol)
    except OribiError as error:
        raise OribiError(f"{error} The suites are {', '.join(SUITES)}." if suggestion(env, SUITES) else error) from None


def _flags(settings: dict[str, Any]) -> list[str]:
    return [
        arguments.flag(name if value else f"no_{name}")
        if isinstance(value, bool)
        else f"{arguments.flag(name)}={_as_text(value)}"
        for name, value in sorted(settings.items())
    ]


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str | Path):
        return "none" if value is None else str(value)
    try:
        return json.dumps(value, separators=(",", ":"), sort_keys=True)
    except TypeError:
        raise OribiError(f"{value!r} cannot be handed to a run. Put dates and times in quotes.") from None


def _folder_name(text: str) -> str:
    """Safe in a path and in a shell. A digest keeps apart the texts that would otherwise become alike."""
    plain = re.sub(r"[^\w.,=+-]+", "-", text).strip(".-")
    if plain == text and 0 < len(text.encode()) <= _LONGEST_NAME:
        return text
    return f"{plain[: _LONGEST_NAME // 2]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")

"""What a sweep file lists: its agents, envs and seeds, and the settings that it varies.

The settings that a sweep's runs will have once their preset is applied, worked out before any run starts.

From a sweep file to a list of `oribi train` commands, each with a folder of its own.
"""

import collections
import contextlib
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from oribi.envs.batched import EnvSource
from oribi.envs.lookup import SUITES, find_env
from oribi.envs.multitask import SEPARATOR
from oribi.envs.spaces import with_roles
from oribi.errors import OribiError, suggestion
from oribi.experiments import presets
from oribi.experiments.config import Config, RunSettings, flatten, full_name
from oribi.experiments.flags import (
    Groups,
    Setting,
    as_flag,
    as_text,
    build_config,
    by_full_name,
    by_owner,
    groups_for,
    overlay,
    read_toml,
    settings_of,
)
from oribi.experiments.jobs import Job
from oribi.experiments.resolve import check_idle_settings, idle_settings, resolve
from oribi.experiments.storage.run_folder import RunFolder
from oribi.specs import Spec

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


class Resolver:
    """Resolves configs as their runs will. That takes an env's spaces, so it makes each env once."""

    def __init__(self) -> None:
        self._examined: dict[str, tuple[EnvSource, Spec]] = {}

    def with_held_preset(self, values: dict[str, Any], groups: Groups, first: Config, env: str) -> dict[str, Any]:
        """`values` with those added that make the run's other settings equal to the resolved ones of `first`."""
        wanted, held = all_values(self._resolve(first, env)[0]), dict[str, Any]()
        while True:  # A preset fits some sizes to others, so holding one value may move another.
            given = build_config(values | held, groups)
            config, spec = self._resolve(given, env)
            free = {name: value for name, value in all_values(config).items() if name not in values | held}
            if not (differing := {name: wanted[name] for name in free if free[name] != wanted[name]}):
                break
            held |= differing
        try:
            check_idle_settings(given, config, spec, of_the_env={}, tolerated=())
        except OribiError:  # The run would refuse values that cannot act in it, and it is the same without them.
            held = {name: value for name, value in held.items() if name not in idle_settings(config, spec)}
        return values | held

    def refuse_if_always_idle(self, name: str, runs: Iterable[tuple[Config, str]]) -> None:
        """Raises if a varied setting acts in none of the runs, each of which is a config with its env."""
        reason = None
        for given, env in runs:
            try:
                reason = idle_settings(*self._resolve(given, env)).get(name)
            except OribiError:  # That run will fail with the reason, and must not stop the others.
                return
            if not reason:
                return
        if reason:
            raise OribiError(f"{name} has no effect {reason}, so its values would all give the same run. Remove it.")

    def _resolve(self, given: Config, env: str) -> tuple[Config, Spec]:
        run = given.run.replace(out=Path())  # Each run of a sweep has a folder.
        key = repr((env, run.env_kwargs, run.wrappers, run.backend, run.atari_protocol))
        if key not in self._examined:
            source = find_env(env, run.env_kwargs, run.backend, run.atari_protocol, wrappers=run.wrappers)
            self._examined[key] = source.examine(in_process=run.workers == 0)
        source, spec = self._examined[key]
        spec = with_roles(spec, run.observe_as)
        return resolve(given._replace(run=run), None, source, spec), spec


def all_values(config: Config) -> dict[str, Any]:
    """Every setting of a config, by its full name."""
    by_owner = {owner: dict(settings) for owner, settings in config._asdict().items()}
    return flatten(by_owner, type(config.agent).model_fields)


MOST_RUNS = 100_000
_LONGEST_NAME = 120
_IN_THE_SINGULAR = {"agent": "Write agents = [...].", "env": "Write envs = [...]."}
_SET_BY_THE_SWEEP = {
    "seed": "Write seeds = [...].",
    "out": "Set it once, at the top of the file.",
    **dict.fromkeys(("coordinator", "num_hosts", "rank"), "Each run of a sweep has one host."),
}


class _Method(NamedTuple):
    """An agent with one choice of the varied settings."""

    agent: str
    folder_name: str
    values: dict[str, Any]  # of its flags, by full name
    config: Config
    seed_name: str  # the full name of the run's seed
    schedulable: set[str]  # the names among `values` of the settings that take a schedule


class _Run(NamedTuple):
    """A job, with what it was made from."""

    job: Job
    seed: int
    config: Config
    env: str
    varied: list[str]  # the settings for which its group has several values


def read_sweep(path: str, out: str | None = None) -> tuple[Path, list[Job]]:
    """The sweep's folder and its runs, in an order that depends on the file alone. All settings are checked."""
    with reading(path, out) as (root, top):
        return root, list_jobs(root, top)


@contextlib.contextmanager
def reading(path: str, out: str | None) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A block with the sweep's folder and the rest of its file. A refusal from inside it gets the file's name."""
    top = read_toml(path)
    try:
        own_out = top.pop("out", f"runs/{Path(path).stem}")
        if not isinstance(own_out, str):
            raise OribiError(f"out must be a folder's name in quotes, but it is {own_out!r}.")
        if (root := os.path.expanduser(out or own_out)).startswith("~"):
            raise OribiError(f"{root} is in the home of no known user. Choose another out.")
        yield Path(root), top
    except OribiError as error:
        raise OribiError(f"{path}: {error}") from None


def list_jobs(root: Path, table: dict[str, Any]) -> list[Job]:
    """The runs of a sweep file's contents."""
    top = dict(table)
    groups = top.pop("group", [{}])
    if not (isinstance(groups, list) and all(isinstance(group, dict) for group in groups)):
        raise OribiError("Begin each group with [[group]], in double brackets.")
    by_folder: dict[str, _Run] = {}
    by_varied_name: dict[str, list[_Run]] = collections.defaultdict(list)
    resolver = Resolver()
    for group in groups:
        for run in _expand(root, top, group, resolver, room=MOST_RUNS - len(by_folder)):
            _check_words(run.job)
            folder = str(run.job.folder).casefold()  # as some file systems see it
            if folder in by_folder:
                raise OribiError(
                    f'Two runs would share {run.job.folder}. Remove the repeat, or give its group a name = "...".'
                )
            by_folder[folder] = run
            for name in run.varied:
                by_varied_name[name].append(run)
    for name, runs in by_varied_name.items():
        if not any(RunFolder(run.job.folder).holds_a_run() for run in runs):  # A sweep that has begun goes on.
            resolver.refuse_if_always_idle(name, ((run.config, run.env) for run in runs))
    # Seed by seed, so that an unfinished sweep has something to say about every method on every env.
    return [run.job for run in sorted(by_folder.values(), key=lambda run: run.seed)]


def floats_to_check(agent: str, varied: dict[str, list[Any]]) -> tuple[str, ...]:
    """The varied settings that each run of a user's agent must read. Only tracing the agent shows whether it does.

    There are none unless all varied values are floats other than 0, since any other value may switch a part off.
    """
    groups = groups_for(agent)
    known = settings_of(groups)
    are_plain_floats = all(
        known[name].takes_a_schedule and all(type(value) in (int, float) and value for value in values)
        for name, values in varied.items()
    )
    return tuple(varied) if are_plain_floats and not presets.is_built_in(groups["agent"]) else ()


def _expand(root: Path, top: dict[str, Any], group: dict[str, Any], resolver: Resolver, room: int) -> Iterator[_Run]:
    """Every run of one group."""
    merged = top | group
    agents, envs, seeds = read_axes(merged)
    varied = read_varied(top, group)
    if len(agents) * len(envs) * len(seeds) * math.prod(map(len, varied.values())) > room:
        raise OribiError(f"A sweep may have up to {MOST_RUNS:,} runs. Split this one.")
    choices = [dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())]
    variants_of_agents = [[_method(agent, top, group, choice) for choice in choices] for agent in agents]
    holds_preset = _holds_preset(merged, varied)
    compared = {name: values for name, values in varied.items() if len(values) > 1}
    for env, variants in itertools.product(envs, variants_of_agents):
        varied_floats = floats_to_check(variants[0].agent, compared)
        for method in variants:
            source = _find_env(env, method.config.run)
            values = method.values
            if holds_preset and method is not variants[0]:
                try:
                    values = resolver.with_held_preset(values, groups_for(method.agent), variants[0].config, env)
                except OribiError as error:
                    raise OribiError(f"The preset cannot be held for {method.folder_name}. {error}") from None
            flags = {name: as_flag(name, values[name]) for name in sorted(values)}
            # This only picks the jobs that are worth sending to one process, where they are split by their programs.
            shared = [method.agent, env, *(flag for name, flag in flags.items() if name not in method.schedulable)]
            key = repr(shared) if source.jittable and method.config.run.jit else None
            for seed in seeds:
                folder = root / _folder_name(env) / method.folder_name / _folder_name(f"seed{seed}")
                words = [method.agent, f"--env={env}", as_flag(method.seed_name, seed), *flags.values()]
                settings = {name: as_text(value) for name, value in (values | {method.seed_name: seed}).items()}
                job = Job(folder, words, settings, bundle_key=key, varied_floats=varied_floats)
                yield _Run(job, seed, method.config, env, list(compared))


def _holds_preset(table: dict[str, Any], varied: dict[str, list[Any]]) -> bool:
    holds = table.get("hold_preset", False)
    if not isinstance(holds, bool):
        raise OribiError(f"hold_preset is true or false, but it is {holds!r}.")
    if holds and "preset" in varied:
        raise OribiError("preset is varied, so it cannot be held. Remove hold_preset.")
    return holds


def _method(agent: str, top: dict[str, Any], group: dict[str, Any], choice: dict[str, Any]) -> _Method:
    groups = groups_for(agent)
    known, agents_names = settings_of(groups), groups["agent"].model_fields
    typed = overlay(groups, *(_settings_in(table, groups) for table in (top, group, choice)))
    for name, value in typed.items():
        if isinstance(value, list) and not (known[name].takes(tuple) or _is_schedule(value, known[name])):
            raise OribiError(f"{name} takes one value. To try several, put it under [vary].")
    config = build_config(typed, groups)
    # Validated values make 1e6 and 1000000 name the same run. A module stays the text that names it.
    validated = all_values(config)
    modules = {
        name
        for name, value in typed.items()
        if isinstance(value, str) and ":" in value and not known[name].takes_a_schedule
    }
    values = {name: value if name in modules else validated[name] for name, value in typed.items()}

    labels = [agent.lower()]
    if "name" in top | group:
        labels.append(str((top | group)["name"]))
    labels += [f"{name}={as_text(values[name])}" for name in sorted(choice)]
    seed_name, schedulable = full_name("run", "seed", agents_names), {n for n in values if known[n].takes_a_schedule}
    return _Method(agent, _folder_name(",".join(labels)), values, config, seed_name, schedulable)


def _is_schedule(value: list[Any], setting: Setting) -> bool:
    return setting.takes_a_schedule and all(isinstance(pair, list) for pair in value)


def _settings_in(table: dict[str, Any], groups: Groups) -> dict[str, Any]:
    """The settings of a run among the table's entries, by their full names."""
    entries = {key: value for key, value in table.items() if key not in OWN_KEYS}
    _refuse_any({key for key, value in entries.items() if not isinstance(value, dict)}, _IN_THE_SINGULAR)
    values = by_full_name(entries, groups, others=(*OWN_KEYS, "group"))
    _refuse_any(set(by_owner(values, groups)["run"]), _SET_BY_THE_SWEEP)
    return values


def _refuse_any(names: set[str], remedies: dict[str, str]) -> None:
    for name, remedy in remedies.items():
        if name in names:
            raise OribiError(f"{name} does not belong there. {remedy}")


def _find_env(env: str, settings: RunSettings) -> EnvSource:
    try:
        return find_env(env, settings.env_kwargs, settings.backend, settings.atari_protocol, wrappers=settings.wrappers)
    except OribiError as error:
        if suggestion(env, SUITES):
            raise OribiError(f"{error} The suites are {', '.join(SUITES)}.") from None
        raise


def _check_words(job: Job) -> None:
    """A run's settings reach it as the arguments of a process, which cannot hold every character."""
    for word in job.all_words():
        try:
            if b"\0" in os.fsencode(word):
                raise OribiError(f"{word!r} holds a null character. Remove it.")
        except UnicodeEncodeError:
            raise OribiError(f"{word!a} cannot be written in this locale. Set PYTHONUTF8=1.") from None


def _folder_name(text: str) -> str:
    """Safe in a path and in a shell. A digest keeps apart texts that would otherwise get one name."""
    plain = re.sub(r"[^\w.,=+-]+", "-", text).strip(".-")
    if plain == text and 0 < len(text.encode()) <= _LONGEST_NAME:
        return text
    return f"{plain[: _LONGEST_NAME // 2]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")

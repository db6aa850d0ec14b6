"""What a report takes from a run's settings.json."""

import dataclasses
import itertools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from oribi.errors import OribiError, first_line
from oribi.experiments.reports.text import readable, show_pairs, show_value
from oribi.experiments.settings.named import AGENTS
from oribi.experiments.settings.owners import flatten
from oribi.experiments.settings.run import FIXED_FOR_A_RUN, RunSettings
from oribi.experiments.storage.changes import read_changes
from oribi.experiments.storage.env_identity import EnvIdentity, identities
from oribi.experiments.storage.record import Argument, Record, Start
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.saving.checkpoints import Checkpoints
from oribi.networks import Network

_RUN_SETTINGS_OF_A_METHOD = tuple(name for name in (*FIXED_FOR_A_RUN, "steps", "init_from") if name != "seed")
# These may change from one start to the next, so they do not tell methods apart. They can still move a score.
_CIRCUMSTANCES = ("actors", "devices", "actor_devices", "num_hosts", "evaluation_episodes")
_OF_FIRST_WEIGHTS = ("init_checkpoint", "init_partial", "init_digest")
_LONGEST_SHOWN = 60  # characters
_BUILT_IN_AGENTS = {kind.__name__: kind for kind in AGENTS.values()}


@dataclasses.dataclass(frozen=True)
class Task:
    """Scores compare only within one of these."""

    env: str
    backend: str
    protocol: str  # Atari's, or empty
    env_kwargs: str = ""  # as key=value pairs, with a partial's arguments and any wrappers among them
    variant: str = ""  # the captured values and the code in which it differs from the report's other tasks


class Value(NamedTuple):
    """A value that shapes an env or a method. Values with one digest are equal."""

    digest: str
    shown: str


@dataclasses.dataclass(frozen=True)
class Share:
    """One of the tasks of a run that has several."""

    name: str
    position: int
    tasks: int  # how many the run has
    num_envs: int


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run's settings, checked. A run of several tasks is read as one of these for each."""

    folder: Path
    task: Task
    arguments: dict[str, Value]  # as in `EnvIdentity`, with any wrappers among them
    captured: dict[str, Value] | None  # as in `EnvIdentity`
    algorithm: str  # the name of the agent's class
    seed: int
    steps: int
    num_envs: int
    players: int  # in each game. Each counts as an env.
    hosts: int
    diverged: bool
    settings: dict[str, Any]  # those that decide how it learns, by their full names
    circumstances: dict[str, Any]
    given: frozenset[str] | None  # the settings that the user chose, if that was recorded
    hardware: str
    starts: list[Start]  # at least one
    steered: str  # what `trainer.set` and `trainer.call_envs` changed, or nothing
    changes: Value  # the steps and values of those changes
    share: Share | None = None
    variant: str = ""  # the code and the changes in which it differs from other runs of its method

    @property
    def method(self) -> str:
        """A key that all seeds of a method share, whatever their `variant`."""
        return json.dumps([self.algorithm, self.settings, self.history], sort_keys=True)

    def code(self, part: str) -> Value | None:
        """The hashes of that part of the user's code over the run's starts, or None if none was recorded."""
        # An env's class is hashed only if the training process has imported it, so there None says nothing.
        found = [start.code[part] for start in self.starts if part in start.code]
        hashes = dict.fromkeys(own or "built-in" for own in found if own or not part.startswith("env"))
        shown = "+".join(own if own == "built-in" else own[:6] for own in hashes)
        return Value("+".join(hashes), readable(shown)) if hashes else None

    @property
    def history(self) -> str:
        """How it departed from its settings, or nothing if it ran straight through."""
        events: list[str] = []
        for before, start in itertools.pairwise(self.starts):
            if start.step == 0:
                events = []  # It began anew.
                continue
            if start.steps != before.steps:
                events.append(f"{'extended' if start.steps > before.steps else 'cut'} from {before.steps:,} steps")
            if start.learning_rate != before.learning_rate:
                events.append(
                    f"learning rate {show_value(before.learning_rate)} then {show_value(start.learning_rate)}"
                )
        if self.steered:
            events.append(self.steered)
        return ", ".join(events)


def read_run(folder: Path) -> list[StoredRun]:
    """Built-in settings that are newer than the run count at their defaults. Raises if the record is odd."""
    try:
        record = RunFolder(folder).read()
        return _split_by_task(_stored_run(folder, record), record)
    except (OSError, RecursionError) as error:
        raise OribiError(f"Its settings.json cannot be read: {first_line(error)}.") from None


def _describe_env(env: EnvIdentity) -> dict[str, Any]:
    """The `task`, `arguments` and `captured` of a run on that env."""
    arguments = _values(env.arguments)
    if env.wrappers:  # The digest tells apart the arguments that are bound to a wrapper.
        shown = [f"{one.name.rpartition(':')[2]}-{one.digest[:4]}" for one in env.wrappers]
        arguments["wrappers"] = Value(digest([(one.name, one.digest) for one in env.wrappers]), show_value(shown))
    task = Task(readable(env.name), readable(env.backend), readable(env.atari_protocol or ""))
    return {"task": task, "arguments": arguments, "captured": None if env.captured is None else _values(env.captured)}


def _values(arguments: dict[str, Argument]) -> dict[str, Value]:
    return {
        name: Value(one.digest or digest(one.value if one.is_stored else one.shown), show_value(one.shown))
        for name, one in arguments.items()
    }


def _stored_run(folder: Path, record: Record) -> StoredRun:
    run, hardware = _defaults(RunSettings) | record.run, "unknown"
    if record.hardware:
        hardware = "{hosts} host(s) with {cores} core(s) and {devices} x {device}".format(**dict(record.hardware))
    agent = _defaults(_BUILT_IN_AGENTS.get(record.algorithm)) | record.agent
    settings = {
        "agent": agent,
        "network": _defaults(Network) | record.network,
        "run": {name: run[name] for name in _RUN_SETTINGS_OF_A_METHOD},
    }
    if run.get("observe_as"):
        settings["run"]["observe_as"] = run["observe_as"]
    if run["init_from"] is not None:
        settings["run"] |= {name: run[name] for name in _OF_FIRST_WEIGHTS if run.get(name) is not None}
    changes = read_changes(folder, math.inf)
    return StoredRun(
        folder=folder,
        **_describe_env(identities(record)[0]),
        algorithm=readable(record.algorithm),
        seed=run["seed"],
        steps=run["steps"],
        num_envs=run["num_envs"],
        players=record.env.width,
        hosts=max(record.hardware.hosts, 1) if record.hardware else 1,
        diverged=Checkpoints(folder).has_diverged(),
        settings=flatten(settings, agent),
        circumstances=flatten({"run": {name: run[name] for name in _CIRCUMSTANCES}}, agent),
        given=None if record.given is None else frozenset(record.given),
        hardware=readable(hardware),
        starts=record.starts,
        steered=_name_changes(changes),
        changes=_value_of_changes(changes),
    )


def _split_by_task(run: StoredRun, record: Record) -> list[StoredRun]:
    names, width, envs = record.spaces.get("tasks"), record.env.width, list(map(_describe_env, identities(record)))
    if not names:
        return [run]
    if len(names) != len(envs):
        raise OribiError(f"Its settings.json names {len(envs)} envs, but {len(names)} tasks.")
    return [
        dataclasses.replace(
            run,
            **env | {"task": dataclasses.replace(env["task"], env=readable(name))},
            share=Share(name, position, len(names), width * len(range(position, run.num_envs // width, len(names)))),
        )
        for position, (name, env) in enumerate(zip(names, envs, strict=True))
    ]


def _value_of_changes(changes: list[dict[str, Any]]) -> Value:
    """Shown as in `entropy_weight=0.1@5000` if that is short, and otherwise by its digest."""
    own = digest(changes)
    tables = [change["settings"] if isinstance(change.get("settings"), dict) else None for change in changes]
    shown = ",".join(f"{show_pairs(table or {})}@{one['step']}" for table, one in zip(tables, changes, strict=True))
    return Value(own, shown if all(tables) and len(shown) <= _LONGEST_SHOWN else own[:6])


def _name_changes(changes: list[dict[str, Any]]) -> str:
    settings = {name for change in changes if isinstance(change.get("settings"), dict) for name in change["settings"]}
    calls = {f"{change['call']}()" for change in changes if "call" in change}
    return readable(f"steered: {' '.join([*sorted(settings), *sorted(calls)])}") if settings or calls else ""


def _defaults(kind: type[pydantic.BaseModel] | None) -> dict[str, Any]:
    """As a record would hold them, with lists for tuples."""
    fields = kind.model_fields if kind else {}
    return json.loads(json.dumps({name: field.default for name, field in fields.items() if not field.default_factory}))

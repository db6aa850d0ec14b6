"""What a report takes from a run's settings.json."""

import collections
import dataclasses
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

import pydantic

from oribi.errors import OribiError, first_line
from oribi.experiments.reports.text import readable, show_pairs, show_value
from oribi.experiments.settings.named import AGENTS
from oribi.experiments.settings.owners import flatten
from oribi.experiments.settings.run import FIXED_FOR_A_RUN, RunSettings
from oribi.experiments.storage.changes import read_changes
from oribi.experiments.storage.env_identity import EnvIdentity, identities
from oribi.experiments.storage.record import Record, Start
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.run_folder import RunFolder
from oribi.networks import Network

_RUN_SETTINGS_OF_A_METHOD = tuple(name for name in (*FIXED_FOR_A_RUN, "steps", "init_from") if name != "seed")
# These may change from one start to the next, so they do not tell methods apart. They can still move a score.
_CIRCUMSTANCES = ("actors", "devices", "actor_devices", "num_hosts", "evaluation_episodes")
_SEED = re.compile(r"(^|[.'])seed('])?$")  # as in seed, args.seed and config['seed']
_BUILT_IN_AGENTS = {kind.__name__: kind for kind in AGENTS.values()}


@dataclasses.dataclass(frozen=True)
class Task:
    """Scores compare only within one of these."""

    env: str
    backend: str
    protocol: str  # Atari's, or empty
    env_kwargs: str  # as key=value pairs, with a partial's arguments and any wrappers among them
    variant: str = ""  # the captured values, such as a closure's, in which it differs from other tasks of the report


@dataclasses.dataclass(frozen=True)
class Share:
    """One of the tasks of a run that has several."""

    name: str
    position: int
    num_envs: int


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run's settings, checked. A run of several tasks is read as one of these for each."""

    folder: Path
    task: Task
    captured: dict[str, Any] | None  # as in `EnvIdentity`, in the form in which they are shown
    algorithm: str  # the name of the agent's class
    seed: int
    steps: int
    num_envs: int
    settings: dict[str, Any]  # those that decide how it learns, by their full names
    circumstances: dict[str, Any]
    given: frozenset[str] | None  # the settings that the user chose, if that was recorded
    hardware: str
    starts: list[Start]  # at least one
    steered: str  # what `trainer.set` and `trainer.call_envs` changed, or nothing
    share: Share | None = None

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


def describe_fault(error: pydantic.ValidationError) -> str:
    """The end of a sentence that begins with the file's name."""
    fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    return f"has no {key}." if fault["type"] == "missing" else f"has an odd {key or 'form'}: {fault['msg']}."


def tell_variants_apart(runs: list[StoredRun]) -> list[StoredRun]:
    """Splits each task by the captured values in which its runs differ. A value that is named `seed` is not one."""
    by_task: dict[Task, list[dict[str, Any]]] = collections.defaultdict(list)
    for run in runs:
        by_task[run.task] += [] if run.captured is None else [run.captured]
    differing = {task: _differing_names(known) for task, known in by_task.items()}

    def with_variant(run: StoredRun) -> StoredRun:
        own = {name: value for name, value in (run.captured or {}).items() if name in differing[run.task]}
        return dataclasses.replace(run, task=dataclasses.replace(run.task, variant=show_pairs(own)))

    return list(map(with_variant, runs))


def _differing_names(tables: list[dict[str, Any]]) -> set[str]:
    names = {name for table in tables for name in table}
    return {name for name in names if len({show_value(table.get(name)) for table in tables}) > 1}


def _describe_env(env: EnvIdentity) -> dict[str, Any]:
    """The `task` and `captured` of a run on that env."""
    shown = {name: argument.shown for name, argument in env.arguments.items()}
    if env.wrappers:  # The digest tells apart the arguments that are bound to a wrapper.
        shown["wrappers"] = [f"{one.name.rpartition(':')[2]}-{one.digest[:4]}" for one in env.wrappers]
    task = Task(readable(env.name), readable(env.backend), readable(env.atari_protocol or ""), show_pairs(shown))
    captured = env.captured and {
        name.strip("<>"): argument.shown for name, argument in env.captured.items() if not _SEED.search(name)
    }
    return {"task": task, "captured": captured}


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
    return StoredRun(
        folder=folder,
        **_describe_env(identities(record)[0]),
        algorithm=readable(record.algorithm),
        seed=run["seed"],
        steps=run["steps"],
        num_envs=run["num_envs"],
        settings=flatten(settings, agent),
        circumstances=flatten({"run": {name: run[name] for name in _CIRCUMSTANCES}}, agent),
        given=None if record.given is None else frozenset(record.given),
        hardware=readable(hardware),
        starts=record.starts,
        steered=_describe_changes(read_changes(folder, math.inf)),
    )


def _split_by_task(run: StoredRun, record: Record) -> list[StoredRun]:
    """The other tasks are part of the method, so it stays apart from runs on one task and on other sets of them."""
    names, width, envs = record.spaces.get("tasks"), record.env.width, list(map(_describe_env, identities(record)))
    if not names:
        return [run]
    if len(names) != len(envs):
        raise OribiError(f"Its settings.json names {len(envs)} envs, but {len(names)} tasks.")
    own_arguments = [env["task"].env_kwargs for env in envs if any(task.arguments for task in record.env.tasks)]
    together = f"{len(names)}-{digest(names + own_arguments)[:4]}"
    return [
        dataclasses.replace(
            run,
            task=dataclasses.replace(env["task"], env=readable(name)),
            captured=env["captured"],
            settings=run.settings | {"tasks": together},
            given=(run.given or frozenset()) | {"tasks"},
            share=Share(name, position, width * len(range(position, run.num_envs // width, len(names)))),
        )
        for position, (name, env) in enumerate(zip(names, envs, strict=True))
    ]


def _describe_changes(changes: list[dict[str, Any]]) -> str:
    """By name alone, so that seeds of one controller, whose values differ, stay one method."""
    settings = {name for change in changes if isinstance(change.get("settings"), dict) for name in change["settings"]}
    calls = {f"{change['call']}()" for change in changes if "call" in change}
    return readable(f"steered: {' '.join([*sorted(settings), *sorted(calls)])}") if settings or calls else ""


def _defaults(kind: type[pydantic.BaseModel] | None) -> dict[str, Any]:
    """As a record would hold them, with lists for tuples."""
    fields = kind.model_fields if kind else {}
    return json.loads(json.dumps({name: field.default for name, field in fields.items() if not field.default_factory}))

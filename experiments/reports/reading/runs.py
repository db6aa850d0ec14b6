"""What a report takes from a run's settings.json."""

import dataclasses
import itertools
import json
import math
from pathlib import Path
from typing import Annotated, Any

import pydantic

from oribi.errors import OribiError, first_line
from oribi.experiments.reports.text import readable, show_pairs, show_value
from oribi.experiments.settings.named import AGENTS
from oribi.experiments.settings.owners import flatten
from oribi.experiments.settings.run import FIXED_FOR_A_RUN, RunSettings
from oribi.experiments.storage.changes import read_changes
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.run_folder import RunFolder
from oribi.networks import Network

_RUN_SETTINGS_OF_A_METHOD = tuple(name for name in (*FIXED_FOR_A_RUN, "steps", "init_from") if name != "seed")
# These may change from one start to the next, so they do not tell methods apart. They can still move a score.
_CIRCUMSTANCES = ("actors", "devices", "actor_devices", "num_hosts", "evaluation_episodes")
_BUILT_IN_AGENTS = {kind.__name__: kind for kind in AGENTS.values()}

Step = Annotated[int, pydantic.Field(ge=0, lt=2**62)]


class Start(pydantic.BaseModel):
    """One start of a run. What is missing is unknown."""

    step: Step
    steps: Step
    learning_rate: float | list[tuple[float, float]]
    versions: dict[str, str | None] = {}
    code: dict[str, str | None] = {}


class _Wrapper(pydantic.BaseModel):
    name: str
    digest: str


class _Env(pydantic.BaseModel):
    name: str
    backend: str
    atari_protocol: str | None
    wrappers: list[_Wrapper] = []
    width: Annotated[Step, pydantic.Field(ge=1)] = 1


class _Spaces(pydantic.BaseModel):
    tasks: list[str] = []


class _Counts(pydantic.BaseModel):
    seed: int
    steps: Step
    num_envs: Annotated[Step, pydantic.Field(ge=1)]


class _Hardware(pydantic.BaseModel):
    hosts: int
    cores: int
    devices: int
    device: str


class _Record(pydantic.BaseModel):
    algorithm: Annotated[str, pydantic.Field(pattern=r"^\w+")]
    agent: dict[str, Any]
    network: dict[str, Any]
    env: _Env
    env_kwargs: dict[str, Any]
    run: _Counts
    spaces: _Spaces = _Spaces()
    oribi_version: str | None = None
    given: list[str] | None = None
    hardware: _Hardware | None = None
    starts: list[Start] = []


@dataclasses.dataclass(frozen=True)
class Task:
    """Scores compare only within one of these."""

    env: str
    backend: str
    protocol: str  # Atari's, or empty
    env_kwargs: str  # as key=value pairs, with any wrappers among them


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
        stored = RunFolder(folder).read()
        record = _Record.model_validate(stored)
        return _split_by_task(_stored_run(folder, record, _defaults(RunSettings) | stored["run"]), record)
    except pydantic.ValidationError as error:
        raise OribiError(f"Its settings.json {describe_fault(error)}") from None
    except (OSError, RecursionError) as error:
        raise OribiError(f"Its settings.json cannot be read: {first_line(error)}.") from None


def describe_fault(error: pydantic.ValidationError) -> str:
    """The end of a sentence that begins with the file's name."""
    fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    return f"has no {key}." if fault["type"] == "missing" else f"has an odd {key or 'form'}: {fault['msg']}."


def _stored_run(folder: Path, record: _Record, run: dict[str, Any]) -> StoredRun:
    env, hardware = record.env, "unknown"
    if record.hardware:
        hardware = "{hosts} host(s) with {cores} core(s) and {devices} x {device}".format(**dict(record.hardware))
    agent = _defaults(_BUILT_IN_AGENTS.get(record.algorithm)) | record.agent
    settings = {
        "agent": agent,
        "network": _defaults(Network) | record.network,
        "run": {name: run[name] for name in _RUN_SETTINGS_OF_A_METHOD},
    }
    # The digest tells apart the arguments that are bound to a wrapper.
    wrappers = (
        {"wrappers": [f"{one.name.rpartition(':')[2]}-{one.digest[:4]}" for one in env.wrappers]}
        if env.wrappers
        else {}
    )
    if run.get("observe_as"):
        settings["run"]["observe_as"] = run["observe_as"]
    only_start = Start(step=0, steps=record.run.steps, learning_rate=0, versions={"oribi": record.oribi_version})
    return StoredRun(
        folder=folder,
        task=Task(
            readable(env.name),
            readable(env.backend),
            readable(env.atari_protocol or ""),
            show_pairs(record.env_kwargs | wrappers),
        ),
        algorithm=readable(record.algorithm),
        seed=record.run.seed,
        steps=record.run.steps,
        num_envs=record.run.num_envs,
        settings=flatten(settings, agent),
        circumstances=flatten({"run": {name: run[name] for name in _CIRCUMSTANCES}}, agent),
        given=None if record.given is None else frozenset(record.given),
        hardware=readable(hardware),
        starts=record.starts or [only_start],
        steered=_describe_changes(read_changes(folder, math.inf)),
    )


def _split_by_task(run: StoredRun, record: _Record) -> list[StoredRun]:
    """The other tasks are part of the method, so it stays apart from runs on one task and on other sets of them."""
    names, width = record.spaces.tasks, record.env.width
    if not names:
        return [run]
    together = f"{len(names)}-{digest(names)[:4]}"
    return [
        dataclasses.replace(
            run,
            task=dataclasses.replace(run.task, env=readable(name)),
            settings=run.settings | {"tasks": together},
            given=(run.given or frozenset()) | {"tasks"},
            share=Share(name, position, width * len(range(position, run.num_envs // width, len(names)))),
        )
        for position, name in enumerate(names)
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

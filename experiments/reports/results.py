"""Stored runs, sorted into results: the seeds of one method on one task."""

import collections
import dataclasses
import functools
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import oribi
from oribi.errors import OribiError, suggestion
from oribi.experiments.reports import statistics
from oribi.experiments.settings.owners import flatten
from oribi.experiments.settings.run import FIXED_FOR_A_RUN
from oribi.experiments.storage.run_folder import METRICS_FILE, RunFolder, read_reports

_RUN_SETTINGS_OF_A_METHOD = tuple(name for name in (*FIXED_FOR_A_RUN, "steps", "init_from") if name != "seed")
_WHEN_REPORTED = {
    "episode_return": " It comes once an episode has ended.",
    "evaluation_return": " It comes from training with evaluate_every.",
}
_log = logging.getLogger("oribi")


class Task(NamedTuple):
    """Scores compare only within one of these."""

    env: str
    backend: str
    protocol: str  # Atari's, or empty
    env_kwargs: str  # as key=value pairs


@dataclasses.dataclass(frozen=True)
class Curve:
    """One metric of one run, with an entry for each report that has it."""

    folder: Path
    record: dict[str, Any]
    finished: bool
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @property
    def algorithm(self) -> str:
        """The name of the agent's class."""
        return self.record["algorithm"]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What decides how the run learns. Built-in settings that are newer than it count at their defaults."""
        agent = _defaults(getattr(oribi, self.algorithm, None)) | self.record["agent"]
        network = _defaults(oribi.Network) | self.record["network"]
        run = {name: self.record["run"][name] for name in _RUN_SETTINGS_OF_A_METHOD}
        return flatten({"agent": agent, "network": network, "run": run}, agent)


def _defaults(kind: Any) -> dict[str, Any]:
    """As a record would hold them, with lists for tuples."""
    return json.loads(json.dumps({name: field.default for name, field in getattr(kind, "model_fields", {}).items()}))


@dataclasses.dataclass(frozen=True)
class Result:
    """The seeds of one method on one task."""

    task: Task
    title: str  # the env, and whatever tells this task from others on it
    method: str
    curves: list[Curve]  # one for each seed

    @property
    def counted(self) -> list[Curve]:
        """The finished seeds, if there are any. One that has just begun would drag their score down."""
        return [curve for curve in self.curves if curve.finished] or self.curves

    @property
    def finished(self) -> bool:
        """Whether the counted seeds are."""
        return self.counted[0].finished

    @property
    def step(self) -> int:
        """The last step that all counted seeds have reached."""
        return int(min(curve.steps[-1] for curve in self.counted))

    @property
    def scores(self) -> np.ndarray:
        """Each counted seed's value at that step."""
        return np.array([np.interp(self.step, curve.steps, curve.values) for curve in self.counted])

    @functools.cached_property
    def score(self) -> statistics.Estimate:
        """Their mean, with its interval."""
        return statistics.estimate(statistics.mean, [self.scores])


def read_results(paths: list[Path], metric: str) -> list[Result]:
    """Every run in or below `paths` that has reported `metric`."""
    by_task = _group(_read_curves(paths, metric))
    examples = {task: [curves[0] for curves in methods] for task, methods in by_task.items()}
    distinguishing: dict[str, set[str]] = collections.defaultdict(set)  # the settings that tell methods apart
    for rivals in examples.values():
        for curve in rivals:  # Each task has its own budget of steps, which should not split a method.
            distinguishing[curve.algorithm] |= _differences(curve, rivals) - {"steps"}
    results = [
        Result(task, _title(task, list(by_task)), method, curves)
        for task, methods in by_task.items()
        for method, curves in zip(_labels(examples[task], distinguishing), methods, strict=True)
    ]
    return sorted(results, key=lambda result: (result.title.lower(), result.method.lower()))


def _group(curves: list[Curve]) -> dict[Task, list[list[Curve]]]:
    """For each task, each method's curves in the order of their seeds. Of two with one seed, the longer is kept."""
    by_task: dict[Task, dict[str, dict[int, Curve]]] = collections.defaultdict(dict)
    for curve in sorted(curves, key=lambda curve: curve.steps[-1], reverse=True):
        env, seed = curve.record["env"], curve.record["run"]["seed"]
        task = Task(env["name"], env["backend"], env["atari_protocol"] or "", _pairs(curve.record["env_kwargs"]))
        method = json.dumps([curve.algorithm, curve.settings], sort_keys=True)
        seeds = by_task[task].setdefault(method, {})
        if seed in seeds:
            _log.warning(f"{curve.folder} is left out: it has the same settings and seed as {seeds[seed].folder}.")
        else:
            seeds[seed] = curve
    return {
        task: [[seeds[seed] for seed in sorted(seeds)] for seeds in methods.values()]
        for task, methods in by_task.items()
    }


def _read_curves(paths: list[Path], metric: str) -> list[Curve]:
    for path in paths:
        if not path.is_dir():
            raise OribiError(f"{path} is not a folder. Give the folder of a run, or one that holds runs.")
    # Runs are found by their metrics, because editors and other tools leave files named settings.json too.
    folders = sorted({found.parent.resolve() for path in paths for found in path.rglob(METRICS_FILE)})
    curves, silent, metrics = [], [], set()
    for folder in folders:
        try:
            record = RunFolder(folder).read()
        except OribiError as error:
            _log.warning(f"{folder} is left out. {error}")
            continue
        reports = read_reports(folder)
        metrics |= {name for report in reports for name in report}
        if rows := [(report["step"], report["seconds"], report[metric]) for report in reports if metric in report]:
            curves.append(Curve(folder, record, reports[-1]["step"] >= record["run"]["steps"], *np.array(rows).T))
        else:
            silent.append(folder)
    if not (curves or silent):
        raise OribiError(f"There are no runs in {', '.join(map(str, paths))}.")
    if not curves:
        hint = _WHEN_REPORTED.get(metric) or suggestion(metric, metrics) or f" They have: {', '.join(sorted(metrics))}."
        raise OribiError(f"No run has reported {metric}.{hint}")
    if silent:
        _log.warning(f"{len(silent)} run(s) have not reported {metric} and are left out, such as {silent[0]}.")
    return curves


def _differences(curve: Curve, rivals: list[Curve]) -> set[str]:
    others = [rival.settings for rival in rivals if rival.algorithm == curve.algorithm]
    return {name for name, value in curve.settings.items() if any(other.get(name) != value for other in others)}


def _labels(rivals: list[Curve], distinguishing: dict[str, set[str]]) -> list[str]:
    """Names each method by the distinguishing settings that its user gave, so that it keeps its name from task to task.

    Methods that would then share a name show all their differences instead.
    """

    def label(curve: Curve, names: set[str]) -> str:
        algorithm = {"Impala": "IMPALA"}.get(curve.algorithm, curve.algorithm)
        shown = {name: value for name, value in curve.settings.items() if name in names}
        return f"{algorithm} {_pairs(shown)}".strip()

    short = [label(curve, distinguishing[curve.algorithm] & set(curve.record.get("given", ()))) for curve in rivals]
    return [
        label(curve, _differences(curve, rivals)) if short.count(name) > 1 else name
        for name, curve in zip(short, rivals, strict=True)
    ]


def _title(task: Task, tasks: list[Task]) -> str:
    backends = {other.backend for other in tasks if other.env == task.env}
    backend = task.backend if len(backends) > 1 else ""
    protocol = f"{task.protocol} protocol" if task.protocol else ""
    notes = [backend, protocol, task.env_kwargs]
    return f"{task.env} ({', '.join(filter(None, notes))})" if any(notes) else task.env


def _pairs(settings: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    return " ".join(f"{name}={text(value)}" for name, value in sorted(settings.items()))

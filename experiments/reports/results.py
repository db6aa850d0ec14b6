"""Stored runs, sorted into cells: the seeds of one method on one task."""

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
from oribi.experiments.logs.metrics_log import read_reports
from oribi.experiments.reports import statistics
from oribi.experiments.settings.run import FIXED_FOR_A_RUN
from oribi.experiments.storage.run_folder import RunFolder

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
    folder: Path
    record: dict[str, Any]
    finished: bool
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @property
    def algorithm(self) -> str:
        return self.record["algorithm"]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What decides how the run learns. Built-in settings that are newer than it count at their defaults."""
        defaults = {
            name: field.default
            for kind in (oribi.Network, getattr(oribi, self.algorithm, None))
            for name, field in getattr(kind, "model_fields", {}).items()
        }
        run = {name: self.record["run"][name] for name in _RUN_SETTINGS_OF_A_METHOD}
        return json.loads(json.dumps(defaults)) | self.record["agent"] | self.record["network"] | run


@dataclasses.dataclass(frozen=True)
class Cell:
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
        return self.counted[0].finished

    @property
    def step(self) -> int:
        """The last step that all counted seeds have reached."""
        return int(min(curve.steps[-1] for curve in self.counted))

    @property
    def scores(self) -> np.ndarray:
        return np.array([np.interp(self.step, curve.steps, curve.values) for curve in self.counted])

    @functools.cached_property
    def score(self) -> statistics.Estimate:
        return statistics.estimate(statistics.mean, [self.scores])


def read_cells(paths: list[Path], metric: str) -> list[Cell]:
    """Every run in or below `paths` that has reported `metric`."""
    by_task: dict[Task, dict[str, dict[int, Curve]]] = collections.defaultdict(dict)
    for curve in sorted(_read_curves(paths, metric), key=lambda curve: -curve.steps[-1]):
        env = curve.record["env"]
        task = Task(env["name"], env["backend"], env["atari_protocol"] or "", _pairs(curve.record["env_kwargs"]))
        seeds = by_task[task].setdefault(json.dumps([curve.algorithm, curve.settings], sort_keys=True), {})
        if (kept := seeds.setdefault(curve.record["run"]["seed"], curve)) is not curve:
            _log.warning(f"{curve.folder} is left out: it has the same settings and seed as {kept.folder}.")
    groups = {
        task: [[seeds[seed] for seed in sorted(seeds)] for seeds in methods.values()]
        for task, methods in by_task.items()
    }
    firsts = {task: [curves[0] for curves in methods] for task, methods in groups.items()}
    telling: dict[str, set[str]] = collections.defaultdict(set)
    for rivals in firsts.values():
        for curve in rivals:  # Each task has its own budget of steps, which should not split a method.
            telling[curve.algorithm] |= _differences(curve, rivals) - {"steps"}
    cells = [
        Cell(task, _title(task, list(groups)), method, curves)
        for task, methods in groups.items()
        for method, curves in zip(_labels(firsts[task], telling), methods, strict=True)
    ]
    return sorted(cells, key=lambda cell: (cell.title.lower(), cell.method.lower()))


def _read_curves(paths: list[Path], metric: str) -> list[Curve]:
    for path in paths:
        if not path.is_dir():
            raise OribiError(f"{path} is not a folder. Give the folder of a run, or one that holds runs.")
    # Editors and other tools leave files named settings.json too.
    folders = sorted({found.parent.resolve() for path in paths for found in path.rglob("metrics.jsonl")})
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


def _labels(rivals: list[Curve], telling: dict[str, set[str]]) -> list[str]:
    """Names each by the telling settings that its user gave, so that a method keeps its name from task to task."""

    def label(curve: Curve, names: set[str]) -> str:
        algorithm = {"Impala": "IMPALA"}.get(curve.algorithm, curve.algorithm)
        shown = {name: value for name, value in curve.settings.items() if name in names}
        return f"{algorithm} {_pairs(shown)}".strip()

    short = [label(curve, telling[curve.algorithm].intersection(curve.record.get("given", ()))) for curve in rivals]
    return [
        label(curve, _differences(curve, rivals)) if short.count(name) > 1 else name
        for name, curve in zip(short, rivals, strict=True)
    ]


def _title(task: Task, tasks: list[Task]) -> str:
    backends = {other.backend for other in tasks if other.env == task.env}
    notes = [task.backend * (len(backends) > 1), task.protocol and f"{task.protocol} protocol", task.env_kwargs]
    return f"{task.env} ({', '.join(filter(None, notes))})" if any(notes) else task.env


def _pairs(settings: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in sorted(settings.items())
    )

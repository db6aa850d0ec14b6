"""Curves, sorted into results: the seeds of one method on one task."""

import collections
import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from oribi.errors import OribiError, suggestion
from oribi.experiments.reports import statistics
from oribi.experiments.reports.reading.curves import USUAL_WINDOW, Curve, find_runs, read_curves, thinned
from oribi.experiments.reports.reading.runs import StoredRun, Task
from oribi.experiments.reports.text import Notes, readable, show_pairs, show_some

Axis = Literal["steps", "seconds"]
MOST_POINTS = 200  # of a curve in a figure or a table


class MeanCurve(NamedTuple):
    """The mean over seeds at some steps or seconds, with its interval."""

    positions: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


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

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """Each counted seed's value at that step."""
        return self.scores_at(self.step)

    @functools.cached_property
    def score(self) -> statistics.Estimate:
        """Their mean, with its interval."""
        return statistics.estimate(statistics.mean, [self.scores])

    def scores_at(self, step: float) -> np.ndarray:
        """Each counted seed's value there, on the straight line between its reports."""
        return np.array([np.interp(step, curve.steps, curve.values) for curve in self.counted])

    def mean_curve(self, axis: Axis) -> MeanCurve:
        """It covers the stretch where all counted seeds have values, and is empty if there is none."""
        own_positions = [getattr(curve, axis) for curve in self.counted]
        start, ends = max(own[0] for own in own_positions), [own[-1] for own in own_positions]
        # A finished seed keeps its score while slower ones catch up.
        stop = max(ends) if self.finished else min(ends)
        positions = np.unique(np.concatenate(own_positions))
        positions = positions[(start <= positions) & (positions <= stop)]
        positions = positions[thinned(len(positions), MOST_POINTS)]
        values = np.array([np.interp(positions, getattr(curve, axis), curve.values) for curve in self.counted])
        return MeanCurve(positions, values.mean(0), *statistics.band(values))


def by_task(results: list[Result]) -> dict[Task, list[Result]]:
    """The rivals on each task, in their order."""
    rivals = collections.defaultdict(list)
    for result in results:
        rivals[result.task].append(result)
    return dict(rivals)


def read_results(paths: list[Path], metric: str) -> list[Result]:
    """Every run in or below `paths` that has reported `metric`."""
    notes = Notes()
    return make_results(read_curves(find_runs(paths, notes), metric, USUAL_WINDOW, notes), notes)


def make_results(curves: list[Curve], notes: Notes) -> list[Result]:
    """Groups the curves, and names the tasks and methods."""
    grouped = _group(curves, notes)
    examples = {task: [seeds[0].run for seeds in methods] for task, methods in grouped.items()}
    distinguishing: dict[str, set[str]] = collections.defaultdict(set)  # the settings that tell methods apart
    for rivals in examples.values():
        for run in rivals:  # Each task has its own budget of steps, which should not split a method.
            distinguishing[run.algorithm] |= _differences(run, rivals) - {"steps"}
    results = [
        Result(task, _title(task, list(grouped)), method, seeds)
        for task, methods in grouped.items()
        for method, seeds in zip(_names(examples[task], distinguishing), methods, strict=True)
    ]
    return sorted(results, key=lambda result: (result.title.lower(), result.method.lower()))


def relabel(results: list[Result], labels: Mapping[str, str]) -> list[Result]:
    """Gives methods and tasks the user's names."""
    labels = {readable(old): readable(new).strip() for old, new in labels.items()}
    known = dict.fromkeys([*(result.method for result in results), *(result.title for result in results)])
    for old, new in labels.items():
        if old not in known:
            hint = suggestion(old, known) or f" There are {show_some(map(repr, known), 8)}."
            raise OribiError(f"There is no method or task {old!r} to label.{hint}")
        if not new:
            raise OribiError(f"The label for {old!r} is empty.")
    renamed, tasks, methods = [], dict[str, Task](), dict[tuple[Task, str], Result]()
    for result in results:
        title, method = labels.get(result.title, result.title), labels.get(result.method, result.method)
        if tasks.setdefault(title, result.task) != result.task and title in labels.values():
            raise OribiError(f"Two tasks would be labelled {title!r}. Give each its own label.")
        if methods.setdefault((result.task, method), result) is not result and method in labels.values():
            raise OribiError(f"Two methods on {result.title} would be labelled {method!r}. Give each its own label.")
        renamed.append(dataclasses.replace(result, title=title, method=method))
    return renamed


def _group(curves: list[Curve], notes: Notes) -> dict[Task, list[list[Curve]]]:
    """For each task, each method's curves in the order of their seeds. Of two with one seed, the longer is kept."""
    grouped: dict[Task, dict[str, dict[int, Curve]]] = collections.defaultdict(dict)
    for curve in sorted(curves, key=lambda curve: curve.steps[-1], reverse=True):
        run = curve.run
        method = json.dumps([run.algorithm, run.settings, run.history], sort_keys=True)
        seeds = grouped[run.task].setdefault(method, {})
        if run.seed in seeds:
            notes.add(f"{run.folder} is left out: it has the same settings and seed as {seeds[run.seed].run.folder}.")
        else:
            seeds[run.seed] = curve
    return {
        task: [[seeds[seed] for seed in sorted(seeds)] for seeds in methods.values()]
        for task, methods in grouped.items()
    }


def _differences(run: StoredRun, rivals: list[StoredRun]) -> set[str]:
    others = [rival.settings for rival in rivals if rival.algorithm == run.algorithm]
    return {name for name, value in run.settings.items() if any(other.get(name) != value for other in others)}


def _names(rivals: list[StoredRun], distinguishing: dict[str, set[str]]) -> list[str]:
    """Names each method by the distinguishing settings that its user gave, so that it keeps its name from task to task.

    Methods that would then share a name show all their differences instead.
    """

    def name(run: StoredRun, shown: set[str]) -> str:
        algorithm = {"Impala": "IMPALA"}.get(run.algorithm, run.algorithm)
        pairs = show_pairs({key: value for key, value in run.settings.items() if key in shown})
        return " ".join(filter(None, [algorithm, pairs, run.history and f"({run.history})"]))

    short = [name(run, distinguishing[run.algorithm] & (run.given or set())) for run in rivals]
    return [
        name(run, _differences(run, rivals)) if short.count(own) > 1 else own
        for own, run in zip(short, rivals, strict=True)
    ]


def _title(task: Task, tasks: list[Task]) -> str:
    backends = {other.backend for other in tasks if other.env == task.env}
    backend = task.backend if len(backends) > 1 else ""
    protocol = f"{task.protocol} protocol" if task.protocol else ""
    notes = [backend, protocol, task.env_kwargs, task.variant]
    return f"{task.env} ({', '.join(filter(None, notes))})" if any(notes) else task.env

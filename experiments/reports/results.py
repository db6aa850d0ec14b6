"""Curves, sorted into results: the seeds of one method on one task."""

import collections
import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from oribi.errors import OribiError, suggestion
from oribi.experiments.reports import statistics
from oribi.experiments.reports.curves import RECENT_SHARE, Curve, find_runs, read_curves, thinned
from oribi.experiments.reports.runs import StoredRun, Task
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

    @functools.cached_property
    def step(self) -> int:
        """The last step at which as many seeds as possible have a value. If any is finished, unfinished ones wait."""
        ends = {curve.steps[-1] for curve in self._eligible if not curve.run.diverged}
        ends = ends or {max(curve.steps[-1] for curve in self._eligible)}
        return int(max(ends, key=lambda end: (sum(_covers(curve, end) for curve in self._eligible), end)))

    @functools.cached_property
    def counted(self) -> list[Curve]:
        """The seeds that make up the score."""
        return [curve for curve in self._eligible if _covers(curve, self.step)]

    @property
    def finished(self) -> bool:
        """Whether the score is that of the end of training."""
        return any(curve.finished and self.step >= (1 - RECENT_SHARE) * curve.run.steps for curve in self.counted)

    @property
    def _eligible(self) -> list[Curve]:
        """A seed that has just begun would drag finished ones down. To drop one that diverged would flatter them."""
        has_finished = any(curve.finished for curve in self.curves)
        return [curve for curve in self.curves if _has_ended(curve) or not has_finished]

    def has_scores_at(self, step: float) -> bool:
        """Whether all counted seeds have a value there."""
        return all(_covers(curve, step) for curve in self.counted)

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
        start, stop = max(own[0] for own in own_positions), float(self.step)
        if axis == "seconds":
            ends = [own[-1] for own, c in zip(own_positions, self.counted, strict=True) if not _has_ended(c)]
            stop = min(ends, default=max(own[-1] for own in own_positions))
        positions = np.unique(np.concatenate(own_positions))
        positions = positions[(start <= positions) & (positions <= stop)]
        positions = positions[thinned(len(positions), MOST_POINTS)]
        values = np.array([np.interp(positions, getattr(curve, axis), curve.values) for curve in self.counted])
        return MeanCurve(positions, values.mean(0), *statistics.band(values))


def _has_ended(curve: Curve) -> bool:
    """Whether the run's last value is final, so that it holds while slower seeds catch up."""
    return curve.finished or curve.run.diverged


def _covers(curve: Curve, step: float) -> bool:
    """Whether it has a value at that step. A run that diverged keeps its last."""
    return int(curve.steps[0]) <= step and (step <= curve.steps[-1] or curve.run.diverged)


def by_task(results: list[Result]) -> dict[Task, list[Result]]:
    """The rivals on each task, in their order."""
    rivals = collections.defaultdict(list)
    for result in results:
        rivals[result.task].append(result)
    return dict(rivals)


def read_results(paths: list[Path], metric: str) -> list[Result]:
    """Every run in or below `paths` that has reported `metric`."""
    notes = Notes()
    return make_results(read_curves(find_runs(paths, notes), metric, None, notes), notes)


def make_results(curves: list[Curve], notes: Notes) -> list[Result]:
    """Groups the curves, and names the tasks and methods."""
    grouped = _group(_name_procedures(curves), notes)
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
    return sorted(results, key=lambda result: (result.title.lower(), result.title, result.method.lower()))


def relabel(results: list[Result], labels: Mapping[str, str]) -> list[Result]:
    """Gives methods and tasks the user's names. Those that get one name, and differ only as variants, are joined."""
    labels = {readable(old): readable(new).strip() for old, new in labels.items()}
    known = dict.fromkeys([*(result.method for result in results), *(result.title for result in results)])
    for old, new in labels.items():
        if old not in known:
            hint = suggestion(old, known) or f" There are {show_some(map(repr, known), 8)}."
            raise OribiError(f"There is no method or task {old!r} to label.{hint}")
        if not new:
            raise OribiError(f"The label for {old!r} is empty.")
    tasks, renamed = dict[str, Task](), dict[tuple[str, str], Result]()
    for result in results:
        title, method = labels.get(result.title, result.title), labels.get(result.method, result.method)
        task = tasks.setdefault(title, result.task)
        if dataclasses.replace(result.task, variant=task.variant) != task:
            raise OribiError(f"Two tasks would be labelled {title!r}. Give each its own label.")
        earlier = renamed[title, method].curves if (title, method) in renamed else []
        if len({_method_key(curve) for curve in earlier + result.curves}) > 1:
            raise OribiError(f"Two methods on {result.title} would be labelled {method!r}. Give each its own label.")
        renamed[title, method] = Result(task, title, method, earlier + result.curves)
    return list(renamed.values())


def _method_key(curve: Curve) -> tuple[str, str]:
    return curve.run.method, show_pairs(curve.evaluation.procedure) if curve.evaluation else ""


def _name_procedures(curves: list[Curve]) -> list[Curve]:
    """Adds to a run's variant how its stored evaluation differs from others, or from one of the latest checkpoint."""
    procedures = [curve.evaluation.procedure for curve in curves if curve.evaluation]
    names = {name for own in procedures for name in own if _differ(own, procedures[0], name)}
    names |= {name for own in procedures for name in procedures[0] if name not in own}

    def named(curve: Curve) -> Curve:
        own = curve.evaluation.procedure if curve.evaluation else {}
        shown = {name: x for name, x in own.items() if name in names or (name == "checkpoint" and x != "latest")}
        variant = f"{curve.run.variant} {show_pairs(shown)}".strip()
        return dataclasses.replace(curve, run=dataclasses.replace(curve.run, variant=variant))

    return list(map(named, curves))


def _group(curves: list[Curve], notes: Notes) -> dict[Task, list[list[Curve]]]:
    """For each task, each method's curves in the order of their seeds. Of two with one seed, the longer is kept."""
    grouped: dict[Task, dict[tuple[str, str], dict[int, Curve]]] = collections.defaultdict(dict)
    for curve in sorted(curves, key=lambda curve: curve.steps[-1], reverse=True):
        run = curve.run
        seeds = grouped[run.task].setdefault((run.method, run.variant), {})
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
    return {name for name in run.settings if any(_differ(run.settings, other, name) for other in others)}


def _differ(one: dict[str, Any], other: dict[str, Any], name: str) -> bool:
    return name not in other or json.dumps(one[name], sort_keys=True) != json.dumps(other[name], sort_keys=True)


def _names(rivals: list[StoredRun], distinguishing: dict[str, set[str]]) -> list[str]:
    """Names each method by the distinguishing settings that its user gave, so that it keeps its name from task to task.

    Methods that would then share a name show all their differences instead.
    """

    def name(run: StoredRun, shown: set[str]) -> str:
        is_impala = run.algorithm == "Impala" and "IMPALA" not in distinguishing  # A user's class may have that name.
        algorithm = "IMPALA" if is_impala else run.algorithm
        pairs = show_pairs({key: value for key, value in run.settings.items() if key in shown | {"tasks"}})
        return " ".join(filter(None, [algorithm, pairs, run.variant, run.history and f"({run.history})"]))

    short = [name(run, distinguishing[run.algorithm] & (run.given or set())) for run in rivals]
    return [
        name(run, _differences(run, rivals)) if short.count(own) > 1 else own
        for own, run in zip(short, rivals, strict=True)
    ]


def _title(task: Task, tasks: list[Task]) -> str:
    backends = {other.backend for other in tasks if other.env == task.env}
    backend = task.backend if len(backends) > 1 else ""
    protocol = f"{task.protocol} protocol" if task.protocol else ""
    notes = [backend, protocol, task.env_kwargs, task.variant and f"with {task.variant}"]
    return f"{task.env} ({', '.join(filter(None, notes))})" if any(notes) else task.env

"""Scores over several tasks, normalised so that they can be pooled."""

import collections
import dataclasses
import functools
import re
from typing import NamedTuple

import numpy as np

from oribi.experiments.reports import statistics
from oribi.experiments.reports.published import atari57
from oribi.experiments.reports.published.matching import Published
from oribi.experiments.reports.reading.curves import STORED_EVALUATION, TRAINING_RETURN
from oribi.experiments.reports.reading.runs import Task
from oribi.experiments.reports.results import Result, by_task
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.text import Notes

CLEANBA = "Cleanba IMPALA, published, 200M frames"
_CURVE_POINTS = 25
# With these, a game or its rewards may not be those of the random and human scores.
_ANOTHER_GAME = re.compile(r"(^| )(wrappers|mode|difficulty)=")
_EVEN_THRESHOLDS = 100


class Scale(NamedTuple):
    """The raw scores of a task that count as 0 and 1."""

    name: str
    zero: float
    one: float

    def normalize(self, scores: np.ndarray) -> np.ndarray:
        """From raw scores."""
        return (scores - self.zero) / (self.one - self.zero or 1.0)


class CurvePoint(NamedTuple):
    """A method's interquartile mean part of the way through its runs."""

    share: float  # of each task's steps
    step: float | None  # if that is the same on all tasks
    interquartile_mean: Estimate


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """One method's scores over the tasks of a pool."""

    method: str
    finished: bool
    scores: list[np.ndarray]  # normalised: the seeds of each task
    curve: list[CurvePoint]

    @property
    def label(self) -> str:
        """The method's name in tables and figures."""
        return self.method if self.finished else f"{self.method} (unfinished)"

    @functools.cached_property
    def interquartile_mean(self) -> Estimate:
        """Over all runs."""
        return statistics.estimate(statistics.interquartile_mean, self.scores)

    @functools.cached_property
    def median(self) -> Estimate:
        """Over the tasks' means."""
        return statistics.estimate(statistics.median, self.scores)


@dataclasses.dataclass(frozen=True)
class Pool:
    """Methods that were run on the same tasks under one protocol."""

    title: str
    tasks: list[str]
    aggregates: list[Aggregate]

    @functools.cached_property
    def thresholds(self) -> np.ndarray:
        """Where the profiles are taken: evenly spread, and at quantiles in case a few scores lie far out."""
        scores = np.concatenate([seeds for row in self.aggregates for seeds in row.scores])
        margin = 0.02 * (np.ptp(scores) or 1.0)
        even = np.linspace(scores.min() - margin, scores.max() + margin, _EVEN_THRESHOLDS)
        return np.union1d(even, np.quantile(scores, np.linspace(0, 1, _EVEN_THRESHOLDS + 1), method="nearest"))

    @functools.cached_property
    def profiles(self) -> list[list[Estimate]]:
        """For each aggregate, the share of its runs above each threshold."""
        return [statistics.profile(row.scores, self.thresholds) for row in self.aggregates]


def is_score(metric: str) -> bool:
    """Whether it is a return, which can be normalised and pooled."""
    return metric in (TRAINING_RETURN, "evaluation_return", STORED_EVALUATION)


def human_scale(task: Task) -> Scale | None:
    """0 for a random player and 1 for a human. None unless the task is one of the 57 Atari games as it is."""
    is_unchanged = task.protocol and not task.variant and not _ANOTHER_GAME.search(task.env_kwargs)
    reference = atari57.reference_for(task.env) if is_unchanged else None
    return None if reference is None else Scale("Human-normalised", reference.random, reference.human)


def cleanba_score(task: Task) -> float | None:
    """Cleanba's published score, if the task is the same game under the same protocol."""
    reference = atari57.reference_for(task.env)
    same_protocol = (task.protocol, task.env_kwargs, task.variant) == (atari57.CLEANBA_PROTOCOL, "", "")
    return reference.cleanba if reference and same_protocol else None


def make_pools(results: list[Result], published: list[Published], notes: Notes) -> list[Pool]:
    """One pool for each scale and set of two or more tasks."""
    scales = {task: human_scale(task) or _min_max(rivals) for task, rivals in by_task(results).items()}
    rows: dict[tuple[str, str], list[Result]] = collections.defaultdict(list)
    for result in results:
        task = result.task
        conditions = [f"{task.protocol} protocol", task.env_kwargs, task.variant] if task.protocol else []
        rows[", ".join(filter(None, [scales[task].name, *conditions])), result.method].append(result)

    members: dict[tuple[str, tuple[Task, ...]], list[list[Result]]] = collections.defaultdict(list)
    for (scale, _), own in rows.items():
        if len(own) > 1:
            members[scale, tuple(result.task for result in own)].append(own)
    pools, titles = [], collections.Counter[str]()
    for (scale, tasks), methods in members.items():
        title = f"{scale}, {len(tasks)} tasks"
        titles[title] += 1
        title += f", set {titles[title]}" if titles[title] > 1 else ""
        pool = Pool(title, [result.title for result in methods[0]], [_aggregate(own, scales) for own in methods])
        steps = {rivals[0].task: max(result.step for result in rivals) for rivals in zip(*methods, strict=True)}
        beside = [dataclasses.replace(one, runs_step=steps[one.task]) for one in published if one.task in steps]
        for label, raw in _published_scores(tasks, beside, title, notes).items():
            scores = [scales[task].normalize(np.array([score])) for task, score in zip(tasks, raw, strict=True)]
            pool.aggregates.append(Aggregate(label, True, scores, []))
        pools.append(pool)
    return pools


def _aggregate(own: list[Result], scales: dict[Task, Scale]) -> Aggregate:
    scores = [scales[result.task].normalize(result.scores) for result in own]
    return Aggregate(own[0].method, all(result.finished for result in own), scores, _curve(own, scales))


def _published_scores(
    tasks: tuple[Task, ...], published: list[Published], title: str, notes: Notes
) -> dict[str, list[float]]:
    """The raw scores of those baselines that have a comparable one for every task."""
    by_label: dict[str, dict[Task, float]] = {}
    for one in published:
        if not one.caveat:
            scores = by_label.setdefault(one.label, {})
            if one.has_same_budget:
                scores[one.task] = one.score
    complete = {}
    for label, scores in by_label.items():
        if missing := [task.env for task in tasks if task not in scores]:
            notes.add(f"{label}, is left out of '{title}': it has no score at the runs' steps on {missing[0]}.")
        else:
            complete[label] = [scores[task] for task in tasks]
    cleanba = [score for task in tasks if (score := cleanba_score(task)) is not None]
    return complete | ({CLEANBA: cleanba} if len(cleanba) == len(tasks) else {})


def _curve(own: list[Result], scales: dict[Task, Scale]) -> list[CurvePoint]:
    """Tasks may have different budgets, so they are aligned by the share of their steps."""
    first = max(curve.steps[0] / max(result.step, 1) for result in own for curve in result.counted)
    if first >= 1:
        return []
    same_budget = len({result.step for result in own}) == 1
    points = []
    for share in np.linspace(first, 1, _CURVE_POINTS).tolist():
        scores = [scales[result.task].normalize(result.scores_at(share * result.step)) for result in own]
        step = share * own[0].step if same_budget else None
        points.append(CurvePoint(share, step, statistics.estimate(statistics.interquartile_mean, scores)))
    return points


def _min_max(rivals: list[Result]) -> Scale:
    """0 and 1 are the lowest and highest points on any curve of the task."""
    curves = [curve.values for rival in rivals for curve in rival.curves]
    return Scale("Min-max normalised", min(map(np.min, curves)), max(map(np.max, curves)))

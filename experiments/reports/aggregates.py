"""Which published scores stand beside which task, and whether they compare.

Scores over several tasks, normalised so that they can be pooled.

For pairs of methods, the probability that one does better than the other.
"""

import collections
import dataclasses
import functools
import itertools
import re
from typing import NamedTuple

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.reports import published as atari57
from oribi.experiments.reports import statistics
from oribi.experiments.reports.curves import STORED_EVALUATION, TRAINING_RETURN
from oribi.experiments.reports.published import Baseline
from oribi.experiments.reports.results import Result, by_task
from oribi.experiments.reports.runs import Task
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.text import Notes, show_some

_SAME_BUDGET = 0.01  # Dopamine's last scores, at 49.75M steps, stand for 50M.


@dataclasses.dataclass(frozen=True)
class Published:
    """A baseline beside the runs on a task."""

    task: Task
    title: str
    baseline: Baseline
    caveat: str  # why it does not compare, or empty
    runs_step: int  # how far the runs on the task have come

    @property
    def label(self) -> str:
        """Its name in tables and figures."""
        return f"{self.baseline.agent}, published" + (f" (not comparable: {self.caveat})" if self.caveat else "")

    @property
    def step(self) -> int:
        """The step nearest to the runs' that the published scores cover."""
        return int(min(max(self.runs_step, self.baseline.steps[0]), self.baseline.steps[-1]))

    @property
    def score(self) -> float:
        """At that step, on the straight line between the published ones."""
        return float(np.interp(float(self.step), self.baseline.steps, self.baseline.scores))

    @property
    def has_same_budget(self) -> bool:
        """Whether that is the runs' step."""
        return abs(self.step - self.runs_step) <= _SAME_BUDGET * self.runs_step


def match_baselines(name: str, baselines: list[Baseline], results: list[Result], notes: Notes) -> list[Published]:
    """The baselines of the file with that name, on the tasks that they have scores for."""
    matched = []
    for task, rivals in by_task(results).items():
        by_agent: dict[str, list[Baseline]] = {}
        for baseline in baselines:
            if _same_env(task, baseline):
                by_agent.setdefault(baseline.agent, []).append(baseline)
        for agent, found in by_agent.items():
            if len({baseline.protocol for baseline in found}) < len(found):
                raise OribiError(f"{name} has two lines for {agent} on {task.env}. Keep one.")
            step = max(result.step for result in rivals)
            for baseline in [one for one in found if one.protocol == task.protocol] or found:
                matched.append(Published(task, rivals[0].title, baseline, _caveat(task, baseline), step))
    if not matched:
        envs = show_some(dict.fromkeys(baseline.env for baseline in baselines))
        notes.add(f"{name} has no scores for these tasks. It has {envs}.")
    for caveat in dict.fromkeys(one.caveat for one in matched if one.caveat):
        titles = show_some(dict.fromkeys(one.title for one in matched if one.caveat == caveat))
        notes.add(f"The scores of {name} are not comparable on {titles}, and stay out of aggregates: {caveat}.")
    return matched


def _same_env(task: Task, baseline: Baseline) -> bool:
    if task.protocol:
        return atari57.envpool_id(task.env) == atari57.envpool_id(baseline.env)
    return task.env == baseline.env


def _caveat(task: Task, baseline: Baseline) -> str:
    if task.protocol and baseline.protocol != task.protocol:
        return f"{baseline.protocol} protocol" if baseline.protocol else "no protocol stated"
    if task.env_kwargs:
        return "without the runs' env_kwargs"
    return "the runs have several variants of the env" if task.variant else ""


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


_MOST_METHODS = 40  # which make 780 pairs


class Improvement(NamedTuple):
    """Over the tasks that both have run on. `method` is the one that is more likely to win."""

    method: str
    rival: str
    protocol: str  # Atari's, or empty
    tasks: int
    finished: bool
    probability: Estimate


def compare_pairs(results: list[Result], notes: Notes) -> list[Improvement]:
    """It needs no common scale, because runs are compared within each task. Atari protocols are kept apart."""
    by_protocol: dict[str, dict[str, dict[Task, Result]]] = collections.defaultdict(dict)
    for result in results:
        by_protocol[result.task.protocol].setdefault(result.method, {})[result.task] = result
    improvements = []
    for methods in by_protocol.values():
        if len(methods) > _MOST_METHODS:
            notes.add(f"Probabilities of improvement are left out for more than {_MOST_METHODS} methods. Use a filter.")
            continue
        for ours, theirs in itertools.combinations(methods.values(), 2):
            if shared := [task for task in ours if task in theirs and _can_meet(ours[task], theirs[task])]:
                one, other = [ours[task] for task in shared], [theirs[task] for task in shared]
                found = _compare(one, other)
                improvements.append(found if found.probability.value >= 0.5 else _compare(other, one))
    return improvements


def _can_meet(result: Result, rival: Result) -> bool:
    step = min(result.step, rival.step)
    return (result.finished and rival.finished) or (result.has_scores_at(step) and rival.has_scores_at(step))


def _scores(result: Result, rival: Result) -> np.ndarray:
    """The result's scores against that rival. Unless both are finished, they meet at a step that both have reached."""
    return result.scores if result.finished and rival.finished else result.scores_at(min(result.step, rival.step))


def _compare(ours: list[Result], theirs: list[Result]) -> Improvement:
    probability = statistics.probability_of_improvement(
        list(map(_scores, ours, theirs)), list(map(_scores, theirs, ours))
    )
    finished = all(result.finished for result in ours + theirs)
    return Improvement(ours[0].method, theirs[0].method, ours[0].task.protocol, len(ours), finished, probability)

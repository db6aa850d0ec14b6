"""Scores over several tasks, normalised so that they can be pooled."""

import collections
import dataclasses

import numpy as np

from oribi.experiments.reports import atari57, statistics
from oribi.experiments.reports.results import Result, Task
from oribi.experiments.reports.statistics import Estimate

CLEANBA = "Cleanba IMPALA, published, 200M frames"


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """One method's scores over the tasks of a pool."""

    method: str
    finished: bool
    interquartile_mean: Estimate
    median: Estimate

    @property
    def label(self) -> str:
        """The method's name in tables and figures."""
        return self.method if self.finished else f"{self.method} (unfinished)"


@dataclasses.dataclass(frozen=True)
class Pool:
    """Methods that were run on the same tasks under one protocol."""

    title: str
    tasks: list[str]
    aggregates: list[Aggregate]


def is_score(metric: str) -> bool:
    """Whether it is a return, which can be normalised and pooled."""
    return metric in ("episode_return", "evaluation_return")


def human_normalized(task: Task, scores: np.ndarray) -> np.ndarray | None:
    """0 for a random player and 1 for a human. None unless the task is one of the 57 Atari games."""
    reference = atari57.reference_for(task.env) if task.protocol else None
    return None if reference is None else (scores - reference.random) / (reference.human - reference.random)


def cleanba_score(task: Task) -> float | None:
    """Cleanba's published score, if the task is the same game under the same protocol."""
    reference = atari57.reference_for(task.env)
    same_protocol = (task.protocol, task.env_kwargs) == (atari57.CLEANBA_PROTOCOL, "")
    return reference.cleanba if reference and same_protocol else None


def make_pools(results: list[Result]) -> list[Pool]:
    """One pool for each scale and set of two or more tasks."""
    rows: dict[tuple[str, str], list[tuple[Result, np.ndarray]]] = collections.defaultdict(list)
    for result in results:
        task, scores = result.task, human_normalized(result.task, result.scores)
        scale = "Human-normalised" if scores is not None else "Min-max normalised"
        notes = [f"{task.protocol} protocol", task.env_kwargs] if task.protocol else []
        scores = _min_max(result, results) if scores is None else scores
        rows[", ".join(filter(None, [scale, *notes])), result.method].append((result, scores))

    pools: dict[tuple[str, tuple[Task, ...]], Pool] = {}
    for (scale, method), scored in rows.items():
        if len(scored) > 1:
            tasks, titles = tuple(result.task for result, _ in scored), [result.title for result, _ in scored]
            pool = pools.setdefault((scale, tasks), Pool(f"{scale}, {len(tasks)} tasks", titles, []))
            finished = all(result.finished for result, _ in scored)
            pool.aggregates.append(_aggregate(method, finished, [scores for _, scores in scored]))
    for (_, tasks), pool in pools.items():
        if all(cleanba_score(task) is not None for task in tasks):
            published = [np.asarray(human_normalized(task, np.array([cleanba_score(task)]))) for task in tasks]
            pool.aggregates.append(_aggregate(CLEANBA, True, published))
    return list(pools.values())


def _aggregate(method: str, finished: bool, scores: list[np.ndarray]) -> Aggregate:
    estimates = (statistics.estimate(kind, scores) for kind in (statistics.interquartile_mean, statistics.median))
    return Aggregate(method, finished, *estimates)


def _min_max(result: Result, results: list[Result]) -> np.ndarray:
    """0 and 1 are the lowest and highest points on any curve of the task."""
    seen = np.concatenate([curve.values for rival in results if rival.task == result.task for curve in rival.curves])
    return (result.scores - seen.min()) / (np.ptp(seen) or 1.0)

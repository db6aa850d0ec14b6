"""Scores over several tasks, normalised so that they can be pooled."""

import collections
import dataclasses

import numpy as np

from oribi.experiments.reports import atari57, statistics
from oribi.experiments.reports.results import Cell, Task
from oribi.experiments.reports.statistics import Estimate

CLEANBA = "Cleanba IMPALA, published, 200M frames"


@dataclasses.dataclass(frozen=True)
class Aggregate:
    method: str
    finished: bool
    interquartile_mean: Estimate
    median: Estimate


@dataclasses.dataclass(frozen=True)
class Pool:
    """Methods that were run on the same tasks under one protocol."""

    title: str
    tasks: list[str]
    aggregates: list[Aggregate]


def is_score(metric: str) -> bool:
    return metric in ("episode_return", "evaluation_return")


def human_normalized(task: Task, scores: np.ndarray) -> np.ndarray | None:
    reference = atari57.reference_for(task.env) if task.protocol else None
    return None if reference is None else (scores - reference.random) / (reference.human - reference.random)


def cleanba_score(task: Task) -> float | None:
    reference = atari57.reference_for(task.env)
    same_protocol = (task.protocol, task.env_kwargs) == (atari57.CLEANBA_PROTOCOL, "")
    return reference.cleanba if reference and same_protocol else None


def make_pools(cells: list[Cell]) -> list[Pool]:
    """One pool for each scale and set of two or more tasks."""
    rows: dict[tuple[str, str], list[tuple[Cell, np.ndarray]]] = collections.defaultdict(list)
    for cell in cells:
        task, scores = cell.task, human_normalized(cell.task, cell.scores)
        scale = "Human-normalised" if scores is not None else "Min-max normalised"
        notes = [f"{task.protocol} protocol", task.env_kwargs] if task.protocol else []
        scores = _min_max(cell, cells) if scores is None else scores
        rows[", ".join(filter(None, [scale, *notes])), cell.method].append((cell, scores))

    pools: dict[tuple[str, tuple[Task, ...]], Pool] = {}
    for (scale, method), results in rows.items():
        if len(results) > 1:
            tasks, titles = tuple(cell.task for cell, _ in results), [cell.title for cell, _ in results]
            pool = pools.setdefault((scale, tasks), Pool(f"{scale}, {len(tasks)} tasks", titles, []))
            finished = all(cell.finished for cell, _ in results)
            pool.aggregates.append(_aggregate(method, finished, [scores for _, scores in results]))
    for (_, tasks), pool in pools.items():
        if all(cleanba_score(task) is not None for task in tasks):
            published = [np.asarray(human_normalized(task, np.array([cleanba_score(task)]))) for task in tasks]
            pool.aggregates.append(_aggregate(CLEANBA, True, published))
    return list(pools.values())


def _aggregate(method: str, finished: bool, scores: list[np.ndarray]) -> Aggregate:
    estimates = (statistics.estimate(kind, scores) for kind in (statistics.interquartile_mean, statistics.median))
    return Aggregate(method, finished, *estimates)


def _min_max(cell: Cell, cells: list[Cell]) -> np.ndarray:
    """0 and 1 are the lowest and highest points on any curve of the task."""
    seen = np.concatenate([curve.values for rival in cells if rival.task == cell.task for curve in rival.curves])
    return (cell.scores - seen.min()) / (np.ptp(seen) or 1.0)

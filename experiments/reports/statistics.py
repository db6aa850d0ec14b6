"""Means, medians and interquartile means with bootstrap intervals, as in Agarwal et al. 2021."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RESAMPLES = 2_000
_TAILS = (2.5, 97.5)

Statistic = Callable[[list[np.ndarray]], np.ndarray]  # from each task's scores [..., seeds] to [...]


class Estimate(NamedTuple):
    """With a 95% interval, unless there is only one seed to resample."""

    value: float
    low: float | None = None
    high: float | None = None


def mean(tasks: list[np.ndarray]) -> np.ndarray:
    """Over the tasks' means."""
    return np.mean([scores.mean(-1) for scores in tasks], axis=0)


def median(tasks: list[np.ndarray]) -> np.ndarray:
    """Over the tasks' means."""
    return np.median([scores.mean(-1) for scores in tasks], axis=0)


def interquartile_mean(tasks: list[np.ndarray]) -> np.ndarray:
    """The mean of the middle half of all runs. Tasks weigh the same, however many seeds each has."""
    scores = np.concatenate(tasks, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(tasks)) for task in tasks])
    order = scores.argsort(-1)
    # In order, each run covers a stretch of [0, 1] as long as its weight, and counts for the part in the middle half.
    ends = weights[order].cumsum(-1)
    starts = ends - weights[order]
    inside = ends.clip(0.25, 0.75) - starts.clip(0.25, 0.75)
    return 2 * (np.take_along_axis(scores, order, -1) * inside).sum(-1)


def estimate(statistic: Statistic, tasks: list[np.ndarray]) -> Estimate:
    """Stratified: seeds are resampled within each task, and the tasks stay as they are."""
    value = float(statistic(tasks))
    if max(map(len, tasks)) == 1:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = statistic([rng.choice(scores, (RESAMPLES, len(scores))) for scores in tasks])
    return Estimate(value, *np.percentile(resampled, _TAILS).tolist())


def band(values: np.ndarray) -> np.ndarray:
    """The interval `[2, points]` of the mean of whole curves `[seeds, points]`."""
    seeds = len(values)
    shares = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES) / seeds
    return np.percentile(shares @ values, _TAILS, axis=0)

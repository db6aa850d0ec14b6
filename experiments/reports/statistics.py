"""Statistics over runs and tasks with bootstrap intervals, as in Agarwal et al. 2021."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RESAMPLES = 2_000
_TAILS = (2.5, 97.5)

Statistic = Callable[[list[np.ndarray]], np.ndarray]  # from each task's scores [..., seeds] to [...]


class Estimate(NamedTuple):
    """With a 95% interval, unless some task has only one seed, whose spread is then unknown."""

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
    if min(map(len, tasks)) == 1:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = statistic([rng.choice(scores, (RESAMPLES, len(scores))) for scores in tasks])
    return Estimate(value, *np.percentile(resampled, _TAILS).tolist())


def band(values: np.ndarray) -> np.ndarray:
    """The interval `[2, points]` of the mean of whole curves `[seeds, points]`."""
    shares = _resampled_shares(len(values), np.random.default_rng(0))
    return np.percentile(shares @ values, _TAILS, axis=0)


def profile(tasks: list[np.ndarray], thresholds: np.ndarray) -> list[Estimate]:
    """For each threshold, the share of runs that score above it. Tasks weigh the same."""
    rng = np.random.default_rng(0)
    above = [scores[:, None] > thresholds for scores in tasks]  # [seeds, thresholds] for each task
    values = np.mean([own.mean(0) for own in above], axis=0)
    if min(map(len, tasks)) == 1:
        return [Estimate(value) for value in values.tolist()]
    resampled = sum(_resampled_shares(len(own), rng) @ own for own in above) / len(tasks)
    low, high = np.percentile(resampled, _TAILS, axis=0).tolist()
    return [Estimate(*numbers) for numbers in zip(values.tolist(), low, high, strict=True)]


def probability_of_improvement(tasks: list[np.ndarray], rivals: list[np.ndarray]) -> Estimate:
    """The chance that a run beats one of the rival's on a task drawn at random. A tie counts half."""
    rng = np.random.default_rng(0)
    # [seeds, the rival's seeds] for each task
    wins = [(np.sign(ours[:, None] - theirs[None, :]) + 1) / 2 for ours, theirs in zip(tasks, rivals, strict=True)]
    value = float(np.mean([table.mean() for table in wins]))
    if min(map(len, tasks + rivals)) == 1:
        return Estimate(value)
    resampled = np.zeros(RESAMPLES)
    for table in wins:
        our_shares, their_shares = (_resampled_shares(seeds, rng) for seeds in table.shape)
        resampled += (our_shares @ table * their_shares).sum(-1) / len(wins)
    return Estimate(value, *np.percentile(resampled, _TAILS).clip(0, 1).tolist())


def _resampled_shares(seeds: int, rng: np.random.Generator) -> np.ndarray:
    """`[RESAMPLES, seeds]`: the share of each resample that each seed makes up."""
    return rng.multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES) / seeds

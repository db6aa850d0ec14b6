"""For pairs of methods, the probability that one does better than the other."""

import collections
import itertools
from typing import NamedTuple

import numpy as np

from oribi.experiments.reports import statistics
from oribi.experiments.reports.reading.runs import Task
from oribi.experiments.reports.results import Result
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.text import Notes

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

"""All that is asked of Optuna. Each question gets a new study of the trials so far, so Optuna stores nothing."""

import bisect
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from oribi.experiments.search.ranges import Range, Variation, WholeRange
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.search.trials import Trial, merit

_RANDOM_SHARE, _MOST_RANDOM_TRIALS = 1 / 3, 10  # before TPE has enough to go on
_FINISHED_BEFORE_PRUNING = 3
_GOOD_SHARE = 0.25  # A setting matters as far as its values among these trials differ from those among all.
# Optuna would ignore a failed trial and draw its like again. A pruned one without scores ranks last.
_STATES = {"training": TrialState.RUNNING, "finished": TrialState.COMPLETE}


def draw_at_random(search: Search, trials: list[Trial]) -> Values:
    """The values of the next trial, from anywhere in the ranges."""
    return _draw(search, [], optuna.samplers.RandomSampler(_seed(search, trials)))


def draw_near_the_best(search: Search, trials: list[Trial]) -> Values:
    """The values of the next trial by TPE (Bergstra et al. 2011). The first are those of `draw_at_random`."""
    random_trials = min(_MOST_RANDOM_TRIALS, round(search.settings.trials * _RANDOM_SHARE))
    if len(trials) < random_trials or not any(trial.scores for trial in trials):
        return draw_at_random(search, trials)
    return _draw(search, trials, optuna.samplers.TPESampler(n_startup_trials=0, seed=_seed(search, trials)))


def is_behind(search: Search, trials: list[Trial], trial: Trial) -> bool:
    """Whether its best score so far is worse than the median of the finished trials at its stage."""
    study = _study(search, [_frozen(search, other) for other in trials if other.state == "finished"])
    return optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING).prune(study, _frozen(search, trial))


def importances(search: Search, trials: list[Trial]) -> dict[str, float]:
    """Each setting's share in telling the best trials from the rest, by PED-ANOVA (Watanabe et al. 2023).

    The result is empty if ties put all trials among the best.
    """
    distributions, merits = _distributions(search), [merit(search, trial) for trial in trials]
    # Ranks stand in for scores, so that pruned and failed trials count too. Trials that tie share a rank.
    rising = sorted(merits)
    ranks = [len(trials) - bisect.bisect_right(rising, each) for each in merits]
    ranked = [
        optuna.trial.create_trial(params=_params(search, trial), distributions=distributions, value=rank)
        for rank, trial in zip(ranks, trials, strict=True)
    ]
    if max(ranks) < _GOOD_SHARE * len(trials):
        return {}
    study = optuna.create_study(direction="minimize")
    study.add_trials(ranked)
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_GOOD_SHARE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def keep_quiet() -> None:
    """For the whole process. Optuna would announce each study."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)


def _seed(search: Search, trials: list[Trial]) -> int:
    """One for each trial, so that a resumed search draws what it would have drawn."""
    return int(np.random.SeedSequence([search.settings.seed, len(trials)]).generate_state(1)[0])


def _draw(search: Search, trials: list[Trial], sampler: optuna.samplers.BaseSampler) -> Values:
    drawn = _study(search, [_frozen(search, trial) for trial in trials], sampler).ask(_distributions(search)).params
    return {name: drawn[name] if isinstance(each, Range) else each[drawn[name]] for name, each in search.varied.items()}


def _study(
    search: Search, trials: list[FrozenTrial], sampler: optuna.samplers.BaseSampler | None = None
) -> optuna.Study:
    study = optuna.create_study(direction="minimize" if search.settings.minimize else "maximize", sampler=sampler)
    study.add_trials(trials)
    return study


def _frozen(search: Search, trial: Trial) -> FrozenTrial:
    return optuna.trial.create_trial(
        state=_STATES.get(trial.state, TrialState.PRUNED),
        value=trial.scores[-1] if trial.state == "finished" else None,
        params=_params(search, trial),
        distributions=_distributions(search),
        intermediate_values=dict(enumerate(trial.scores)),
    )


def _params(search: Search, trial: Trial) -> dict[str, Any]:
    """Optuna knows a choice by its index, since it may be a list or a table."""
    pairs = ((name, each, trial.values[name]) for name, each in search.varied.items())
    return {name: value if isinstance(each, Range) else each.index(value) for name, each, value in pairs}


def _distributions(search: Search) -> dict[str, BaseDistribution]:
    return {name: _distribution(variation) for name, variation in search.varied.items()}


def _distribution(variation: Variation) -> BaseDistribution:
    if isinstance(variation, WholeRange):
        return IntDistribution(variation.low, variation.high, variation.log)
    if isinstance(variation, Range):
        return FloatDistribution(variation.low, variation.high, variation.log)
    return CategoricalDistribution(range(len(variation)))

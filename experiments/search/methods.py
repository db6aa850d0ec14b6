"""The methods of a search, which draw new trials and end bad ones: random sampling, TPE, and a population.

Optuna does the sampling, the pruning and the importances. Each question gets a new study of the trials so far, so
Optuna stores nothing.
"""

import abc
import bisect
import contextlib
import copy
import dataclasses
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from oribi.errors import OribiError
from oribi.experiments.flags import Schema, Values
from oribi.experiments.search.trials import IntegerRange, Range, Search, Trial, Variation
from oribi.experiments.storage.run_folder import RunFolder

_RANDOM_SHARE, _MAX_RANDOM_TRIALS = 1 / 3, 10  # before TPE has enough to go on
_FINISHED_BEFORE_PRUNING = 3
_GOOD_SHARE = 0.25  # A setting matters as far as its values among these trials differ from those among all.
# Optuna would ignore a failed trial and draw its like again. A pruned one without scores ranks last.
_STATES = {"training": TrialState.RUNNING, "finished": TrialState.COMPLETE}
_MARGIN = 0.05  # of the gap between the best and the worst member: by this much a rival must lead to be copied
_CHANCE_OF_A_CHANGE = 1 / 3  # for each setting, after each stage
_LINEAR_STEP = 0.1  # of a range that is not logarithmic


def make_method(search: Search) -> "Method":
    """The method that the search file names. Raises if it does not suit the search."""
    return Population(search) if search.settings.method == "population" else Sampling(search)


class Method(abc.ABC):
    """A way to choose and end trials. A method keeps no state: it extends and changes the list of trials in place."""

    compares_settings = True  # whether a trial's result can be put down to the values that it began with

    def __init__(self, search: Search) -> None:
        self.search = search

    @abc.abstractmethod
    def resume(self, trials: list[Trial]) -> None:
        """Checks the stored trials of a resumed search, and reopens those that should be tried again."""

    @abc.abstractmethod
    def begin_more(self, trials: list[Trial]) -> None:
        """Adds trials when none is training. If it adds none, the search is over."""

    @abc.abstractmethod
    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        """May end or add trials. Each of `trained` has just failed or ended a stage."""

    def settings_to_repeat(self, trial: Trial) -> Values:
        """The values of the varied settings with which a new run trains as that trial did."""
        return trial.values


class Sampling(Method):
    """Draws a few trials at a time, at random or by TPE, and prunes those that fall behind. Settings stay fixed."""

    def resume(self, trials: list[Trial]) -> None:
        if len(trials) > self.search.settings.trials:
            raise OribiError(
                f"The search in {self.search.root} has drawn {len(trials)} trials already. "
                f"Set trials = {len(trials)} or more, or choose another out."
            )
        for trial in trials:
            if trial.state == "failed":  # The cause may have been the machine's.
                trial.state = "training"

    def begin_more(self, trials: list[Trial]) -> None:
        settings = self.search.settings
        draw = _draw_by_tpe if settings.method == "tpe" else _draw_at_random
        for _ in range(min(settings.trials_at_once, settings.trials - len(trials))):
            trials.append(Trial(len(trials), draw(self.search, trials), self.search.seeds))

    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        for trial in trained:
            if self.search.settings.prune and trial.state == "training" and is_behind(self.search, trials, trial):
                trial.state = "pruned"


class Population(Method):
    """Population-based training (Jaderberg et al. 2017), with the rules of the IMPALA paper (Espeholt et al. 2018).

    Each member is one run. A member that copies another is replaced by a new trial, so no run is ever overwritten.
    """

    compares_settings = False

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        known = Schema.for_agent(search.agent).settings
        self._ranges = {name: each for name, each in search.varied.items() if isinstance(each, Range)}
        for name in search.varied:
            if not (name in self._ranges and known[name].takes_a_schedule):
                raise OribiError(
                    f"A population cannot vary {name}. It takes ranges of the agent's float settings, because only "
                    "those can change during a run."
                )
        if search.settings.trials < 2 or search.settings.stages < 2:
            raise OribiError("A population needs at least 2 trials and 2 stages.")

    def resume(self, trials: list[Trial]) -> None:
        if (members := sum(trial.parent is None for trial in trials)) != self.search.settings.trials:
            raise OribiError(f"The population in {self.search.root} has trials = {members}, which cannot change.")
        if not any(trial.state in ("training", "finished") for trial in trials):  # All failed, so none was replaced.
            last_stage = max(len(trial.scores) for trial in trials)
            for trial in trials:
                if trial.state == "failed" and len(trial.scores) == last_stage:
                    trial.state = "training"

    def begin_more(self, trials: list[Trial]) -> None:
        seeds = self.search.seeds
        for number in range(len(trials), self.search.settings.trials):
            trials.append(Trial(number, _draw_at_random(self.search, trials), [seeds[number % len(seeds)]]))

    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        rivals = [copy.deepcopy(member) for member in trained if member.state == "training"]  # as they were scored
        if not rivals:
            return
        fitness = {rival.number: self.search.merit(rival)[1] for rival in rivals}
        margin = _MARGIN * (max(fitness.values()) - min(fitness.values()))
        rng = np.random.default_rng([self.search.settings.seed, len(rivals[0].scores)])
        for member in trained:
            others = [rival for rival in rivals if rival.number != member.number] or rivals
            rival = others[rng.integers(len(others))]
            if member.state == "failed" or fitness[rival.number] > fitness[member.number] + margin:
                member.state = "failed" if member.state == "failed" else "replaced"
                successor = dataclasses.replace(copy.deepcopy(rival), number=len(trials), parent=rival.number)
                trials.append(successor)
                self._perturb(successor, rng, at_least_one=True)  # It has the rival's seed, and must not be its twin.
            else:
                self._perturb(member, rng, at_least_one=False)

    def settings_to_repeat(self, trial: Trial) -> Values:
        schedules = {name: _schedule(trial, name) for name in self._ranges}
        if "learning_rate" not in schedules:
            return schedules
        # A learning rate that is a schedule would switch off the annealing that the members had.
        stored = RunFolder(self.search.run_folder(trial, trial.seeds[0])).read()
        return schedules | {"anneal_learning_rate": stored.agent.get("anneal_learning_rate") is True}

    def _perturb(self, member: Trial, rng: np.random.Generator, at_least_one: bool) -> None:
        names = [name for name in self._ranges if rng.random() < _CHANCE_OF_A_CHANGE]
        if at_least_one and not names:
            names = [str(rng.choice(list(self._ranges)))]
        values = member.latest_values
        for name in names:
            first_direction = int(rng.choice([-1, 1]))
            for direction in (first_direction, -first_direction):  # One of them may be blocked.
                moved = values | {name: self._moved(values[name], self._ranges[name], direction)}
                if moved != values and self._is_valid(moved):
                    values = moved
                    break
        if values != member.latest_values:
            member.changes.append((member.step, values))

    def _moved(self, value: float, span: Range, direction: int) -> float:
        """The value one step up or down. It may leave a logarithmic range, which says only where members begin."""
        if span.log:
            return value * self.search.settings.factor**direction
        return min(max(value + direction * _LINEAR_STEP * (span.high - span.low), span.low), span.high)

    def _is_valid(self, values: Values) -> bool:
        with contextlib.suppress(OribiError):
            self.search.job(values, seed=0)
            return True
        return False


def _schedule(trial: Trial, name: str) -> list[list[float]]:
    """A setting's history as a schedule. Schedules are piecewise linear, so a change takes two adjacent points."""
    points = {0: trial.values[name]}
    for step, values in trial.changes:
        before = points[max(points)]
        if values[name] != before:
            points.setdefault(step - 1, before)
            points[step] = values[name]
    return [[step, value] for step, value in sorted(points.items())]


# Optuna


def _draw_at_random(search: Search, trials: list[Trial]) -> Values:
    """The values of the next trial, from anywhere in the ranges."""
    return _draw(search, [], optuna.samplers.RandomSampler(_seed(search, trials)))


def _draw_by_tpe(search: Search, trials: list[Trial]) -> Values:
    """The values of the next trial by TPE (Bergstra et al. 2011). The first trials are drawn at random."""
    random_trials = min(_MAX_RANDOM_TRIALS, round(search.settings.trials * _RANDOM_SHARE))
    if len(trials) < random_trials or not any(trial.scores for trial in trials):
        return _draw_at_random(search, trials)
    return _draw(search, trials, optuna.samplers.TPESampler(n_startup_trials=0, seed=_seed(search, trials)))


def is_behind(search: Search, trials: list[Trial], trial: Trial) -> bool:
    """Whether a trial's best score so far is worse than the median of the finished trials at its stage."""
    study = _study(search, [_frozen(search, other) for other in trials if other.state == "finished"])
    return optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING).prune(study, _frozen(search, trial))


def importances(search: Search, trials: list[Trial]) -> dict[str, float]:
    """Each setting's share in telling the best trials from the rest, by PED-ANOVA (Watanabe et al. 2023).

    The result is empty if ties put all trials among the best.
    """
    distributions, merits = _distributions(search), [search.merit(trial) for trial in trials]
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
    """Stops Optuna from announcing each study, for the whole process."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)


def _seed(search: Search, trials: list[Trial]) -> int:
    """A seed for the next trial, so that a resumed search draws what it would have drawn."""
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
    """A trial's values for Optuna, which knows a choice by its index, since a choice may be a list or a table."""
    pairs = ((name, each, trial.values[name]) for name, each in search.varied.items())
    return {name: value if isinstance(each, Range) else each.index(value) for name, each, value in pairs}


def _distributions(search: Search) -> dict[str, BaseDistribution]:
    return {name: _distribution(variation) for name, variation in search.varied.items()}


def _distribution(variation: Variation) -> BaseDistribution:
    if isinstance(variation, IntegerRange):
        return IntDistribution(variation.low, variation.high, variation.log)
    if isinstance(variation, Range):
        return FloatDistribution(variation.low, variation.high, variation.log)
    return CategoricalDistribution(range(len(variation)))

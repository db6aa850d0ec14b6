"""The seam between the loop of a search and the way in which it chooses and ends its trials.

All that is asked of Optuna. Each question gets a new study of the trials so far, so Optuna stores nothing.

Methods whose trials keep their settings: a few are drawn at a time, and those that fall behind are pruned.

Population-based training (Jaderberg et al. 2017), with the rules of the IMPALA paper (Espeholt et al. 2018).

A search from its first trial to its winner.
"""

import abc
import bisect
import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from oribi.errors import OribiError, RunFailed
from oribi.experiments.flags import groups_for, settings_of
from oribi.experiments.jobs import Job, Stage
from oribi.experiments.reports.text import show_number
from oribi.experiments.search.search_file import Range, Search, Values, Variation, WholeRange
from oribi.experiments.search.trials import (
    WINNER_FOLDER,
    TrainAll,
    Trial,
    load_trials,
    merit,
    read_score,
    run_folder,
    save_trials,
    set_outdated_runs_aside,
    stage_job,
    train_a_stage,
)
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.terminal import say


class Method(abc.ABC):
    """It keeps no state: all that it decides follows from the trials, whose list it extends and changes in place."""

    compares_settings = True  # whether a trial's result can be put down to the values that it began with

    def __init__(self, search: Search) -> None:
        """Raises if the method does not suit the search."""
        self.search = search

    def resume(self, trials: list[Trial]) -> None:  # noqa: B027
        """Hears that the search starts again."""

    @abc.abstractmethod
    def begin_more(self, trials: list[Trial]) -> None:
        """Adds trials, now that none is training. If it adds none, the search is over."""

    @abc.abstractmethod
    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        """May end or add trials. Each of `trained` has just failed or ended a stage."""

    def settings_to_repeat(self, trial: Trial) -> Values:
        """With these beside the fixed ones, a new run trains as that trial did."""
        return trial.values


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


class RandomSearch(Method):
    """Draws from anywhere in the ranges."""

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
        for _ in range(min(settings.trials_at_once, settings.trials - len(trials))):
            trials.append(Trial(len(trials), self._draw(trials), self.search.seeds))

    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        for trial in trained:
            if self.search.settings.prune and trial.state == "training" and is_behind(self.search, trials, trial):
                trial.state = "pruned"

    def _draw(self, trials: list[Trial]) -> Values:
        return draw_at_random(self.search, trials)


class TpeSearch(RandomSearch):
    """Draws near the trials that did well."""

    def _draw(self, trials: list[Trial]) -> Values:
        return draw_near_the_best(self.search, trials)


_MARGIN = 0.05  # of the gap between the best and the worst member: by this much a rival must lead to be copied
_CHANCE_OF_A_CHANGE = 1 / 3  # for each setting, after each stage
_LINEAR_STEP = 0.1  # of a range that is not logarithmic


class Population(Method):
    """Each member is one run. One that copies another is replaced by a new trial, so no run is ever overwritten."""

    compares_settings = False

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        known = settings_of(groups_for(search.agent))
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
            trials.append(Trial(number, draw_at_random(self.search, trials), [seeds[number % len(seeds)]]))

    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        rivals = [copy.deepcopy(member) for member in trained if member.state == "training"]  # as they were scored
        if not rivals:
            return
        fitness = {rival.number: merit(self.search, rival)[1] for rival in rivals}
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
        stored = RunFolder(run_folder(self.search, trial, trial.seeds[0])).read()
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
        """On a logarithmic scale it may leave its range, which then says only where the members begin."""
        if span.log:
            return value * self.search.settings.factor**direction
        return min(max(value + direction * _LINEAR_STEP * (span.high - span.low), span.low), span.high)

    def _is_valid(self, values: Values) -> bool:
        with contextlib.suppress(OribiError):
            self.search.job(values, seed=0)
            return True
        return False


def _schedule(trial: Trial, name: str) -> list[list[float]]:
    """A schedule's points are joined by straight lines, so each change takes two points that are one step apart."""
    points = {0: trial.values[name]}
    for step, values in trial.changes:
        before = points[max(points)]
        if values[name] != before:
            points.setdefault(step - 1, before)
            points[step] = values[name]
    return [[step, value] for step, value in sorted(points.items())]


METHODS: dict[str, type[Method]] = {"tpe": TpeSearch, "random": RandomSearch, "population": Population}
_FAILURES_BEFORE_GIVING_UP = 4


class Winner(NamedTuple):
    """The best trial that has finished."""

    trial: Trial
    values: Values  # with which a new run repeats it
    # Its score in the search is too high, since luck has helped to make it the winner. So it trains again on new seeds.
    fresh_jobs: dict[int, Job]  # by seed


def run_trials(method: Method, train_all: TrainAll, on_save: Callable[[list[Trial]], None]) -> list[Trial]:
    """Goes on from the stored trials, stage by stage, until the method has no more. `on_save` hears each change."""
    search = method.search
    if trials := load_trials(search):
        method.resume(trials)
    else:
        set_outdated_runs_aside(search)
    while True:
        if not _training(trials):
            method.begin_more(trials)
        save_trials(search, trials)
        on_save(trials)
        if not (training := _training(trials)):
            return trials
        say(f"Training trials {', '.join(str(trial.number) for trial in training)}.")
        train_a_stage(search, trials, training, train_all)
        method.review(trials, training)
        save_trials(search, trials)
        for trial in training:
            say(_describe(search, trial))
        enough_to_tell = len(trials) >= min(_FAILURES_BEFORE_GIVING_UP, search.settings.trials)
        if enough_to_tell and all(trial.state in ("failed", "replaced") for trial in trials):
            on_save(trials)
            raise RunFailed("Every trial has failed, for the reasons above. The same command tries them again.")


def find_winner(method: Method, trials: list[Trial]) -> Winner | None:
    """The winner among the trials so far, or None if none has finished."""
    search = method.search
    if not (finished := [trial for trial in trials if trial.state == "finished"]):
        return None
    best = max(finished, key=lambda trial: merit(search, trial))
    values, first = method.settings_to_repeat(best), max(search.seeds) + 1
    folder = search.root / WINNER_FOLDER / str(best.number)
    seeds = range(first, first + search.settings.fresh_seeds)
    jobs = {seed: stage_job(search, folder / f"seed{seed}", values, seed, Stage(1.0, {})) for seed in seeds}
    return Winner(best, values, jobs)


def fresh_scores(search: Search, winner: Winner) -> dict[int, float | None]:
    """The winner's score on each fresh seed, or None where that run has not finished with one."""
    return {
        seed: read_score(search, job.folder) if job.is_finished() else None for seed, job in winner.fresh_jobs.items()
    }


def _training(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.state == "training"]


def _describe(search: Search, trial: Trial) -> str:
    score = f", {search.settings.metric} {show_number(trial.scores[-1])}" if trial.scores else ""
    return f"Trial {trial.number}: {len(trial.scores)} of {search.settings.stages} stages{score}, {trial.state}."

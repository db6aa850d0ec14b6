"""A search from its first trial to its winner."""

from collections.abc import Callable
from typing import NamedTuple

from oribi.errors import RunFailed
from oribi.experiments.reports.text import show_number
from oribi.experiments.search.method import Method
from oribi.experiments.search.population import Population
from oribi.experiments.search.sampling import RandomSearch, TpeSearch
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.search.stages import TrainAll, read_score, stage_job, train_a_stage
from oribi.experiments.search.trials import (
    WINNER_FOLDER,
    Trial,
    load_trials,
    merit,
    save_trials,
    set_outdated_runs_aside,
)
from oribi.experiments.sweeps.jobs import Job, Stage
from oribi.experiments.terminal import say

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

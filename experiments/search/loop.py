"""A search from its first trial to its winner."""

from typing import NamedTuple

from oribi.errors import RunFailed
from oribi.experiments.reports.text import show_number
from oribi.experiments.search.method import Method
from oribi.experiments.search.population import Population
from oribi.experiments.search.sampling import RandomSearch, TpeSearch
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.search.stages import TrainAll, make_job, read_score, train_a_stage
from oribi.experiments.search.trials import Trial, load_trials, merit, save_trials
from oribi.experiments.terminal import say

METHODS: dict[str, type[Method]] = {"tpe": TpeSearch, "random": RandomSearch, "population": Population}
_FAILURES_BEFORE_GIVING_UP = 4


class Winner(NamedTuple):
    """The best trial."""

    trial: Trial
    values: Values  # with which a new run repeats it


def run_trials(method: Method, train_all: TrainAll) -> list[Trial]:
    """Goes on from the stored trials, stage by stage, until the method has no more."""
    search = method.search
    trials = load_trials(search)
    if trials:
        method.resume(trials)
    while True:
        if not _training(trials):
            method.begin_more(trials)
        if not (training := _training(trials)):
            return trials
        save_trials(search, trials)
        say(f"Training trials {', '.join(str(trial.number) for trial in training)}.")
        train_a_stage(search, training, train_all)
        enough_to_tell = len(trials) >= min(_FAILURES_BEFORE_GIVING_UP, search.settings.trials)
        if enough_to_tell and all(trial.state in ("failed", "replaced") for trial in trials):
            raise RunFailed("Every trial has failed, for the reasons above. The same command tries them again.")
        method.review(trials, training)
        save_trials(search, trials)
        for trial in training:
            say(_describe(search, trial))


def find_winner(method: Method, trials: list[Trial]) -> Winner:
    """Of a search that is over."""
    best = max(trials, key=lambda trial: merit(method.search, trial))
    return Winner(best, method.settings_to_repeat(best))


def train_again(search: Search, winner: Winner, train_all: TrainAll) -> dict[int, float]:
    """The winner's score on each fresh seed. Its own is too high, since luck has helped to make it the winner."""
    first = max(search.seeds) + 1
    folder = search.root / "winner" / str(winner.trial.number)
    jobs = {
        seed: make_job(folder / f"seed{seed}", search.words(winner.values, seed), share=1.0, changes={})
        for seed in range(first, first + search.settings.fresh_seeds)
    }
    train_all(list(jobs.values()))
    return {seed: score for seed, job in jobs.items() if (score := read_score(search, job)) is not None}


def _training(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.state == "training"]


def _describe(search: Search, trial: Trial) -> str:
    score = f", {search.settings.metric} {show_number(trial.scores[-1])}" if trial.scores else ""
    return f"Trial {trial.number}: {len(trial.scores)} of {search.settings.stages} stages{score}, {trial.state}."

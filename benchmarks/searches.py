"""A search, a random search and a population, each with the same steps: python benchmarks/searches.py [OUT]

The same command resumes it. The random search prunes nothing, so its trials are also the population's first members
with their settings held fixed. Runs train in this process, because they are hardly longer than a process's start.
"""

import dataclasses
import sys
from pathlib import Path

from oribi.errors import RunFailed
from oribi.experiments.jobs import train_job
from oribi.experiments.search import methods
from oribi.experiments.search.run import run_search, run_trials
from oribi.experiments.search.trials import load_trials, read_search

FILE = str(Path(__file__).with_name("lunar_lander.toml"))


def train_here(jobs):
    for job in jobs:
        try:
            if not job.is_finished():
                train_job(job)
        except RunFailed as error:
            print(f"{job.out} failed: {error}")


def make_method(out, **settings):
    search = read_search(FILE, out)
    search.root.mkdir(parents=True, exist_ok=True)
    search = dataclasses.replace(search, settings=search.settings.replace(**settings))
    return methods.make_method(search)


def runs_spent(trials, stages):
    """In whole runs. A failed stage counts in full."""
    return sum(len(trial.scores) + (trial.state == "failed") for trial in trials) / stages


def tpe_within_the_budget(out):
    """What pruning saves goes into further trials, as far as they would fit even if none were pruned."""
    method = make_method(out)
    budget, stages = method.search.settings.trials, method.search.settings.stages
    count = max(budget, len(load_trials(method.search)))
    while True:
        method = make_method(out, trials=count)
        spare = int(budget - runs_spent(run_trials(method, train_here, on_save=lambda trials: None), stages))
        if not spare:
            return method
        count += min(spare, method.search.settings.trials_at_once)


def finish(method):
    run_search(method.search, train_here)
    drawn = sum(trial.parent is None for trial in load_trials(method.search))
    print(f"{method.search.root} has made {drawn} draws.")


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else "runs/searches")
    methods.keep_quiet()
    # Envs start anew with each stage, so even the trials that nothing compares have the same stages.
    finish(make_method(root / "random", method="random", prune=False))
    finish(tpe_within_the_budget(root / "tpe"))
    finish(make_method(root / "population", method="population", factor=2))

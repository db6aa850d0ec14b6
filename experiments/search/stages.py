"""Training trials for one more stage. Each run resumes in a process of its own, as a job of a sweep."""

import contextlib
import dataclasses
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

from oribi.errors import OribiError, RunFailed, suggestion
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.search.trials import Trial, folder_of
from oribi.experiments.storage.run_folder import PARTIAL, read_reports, refuse_links
from oribi.experiments.sweeps.jobs import Job, Stage, prepare_folders, saved_step
from oribi.experiments.terminal import say

TrainAll = Callable[[list[Job]], None]  # It marks the jobs that finish, and raises RunFailed if any does not.
_NOT_COPIED = shutil.ignore_patterns("wandb", ".wandb-id")  # or both would report as one run


def stage_job(search: Search, folder: Path, values: Values, seed: int, stage: Stage) -> Job:
    """The job that trains a run of the search through a stage. Raises if the values are not valid."""
    return dataclasses.replace(search.job(values, seed), folder=folder, stage=stage, bundle_key=None)


def run_folder(search: Search, trial: Trial, seed: int) -> Path:
    """The folder of a trial's run with that seed."""
    return folder_of(search, trial.number) / f"seed{seed}"


def train_a_stage(search: Search, trials: list[Trial], training: list[Trial], train_all: TrainAll) -> None:
    """Gives each trial in `training` its next score, or marks it as failed."""
    for trial in training:
        _copy_parent(search, trial, trials)
    jobs = [_next_jobs(search, trial) for trial in training]
    train_jobs(search, [job for own in jobs for job in own], train_all)
    for trial, own in zip(training, jobs, strict=True):
        scores = [read_score(search, job.folder) for job in own if job.is_finished()]
        if len(scores) < len(trial.seeds) or None in scores:  # A mean over the seeds that survived would be too good.
            trial.state = "failed"
            continue
        trial.scores.append(statistics.fmean(score for score in scores if score is not None))
        trial.step = read_reports(own[0].folder)[-1]["step"]
        if len(trial.scores) == search.settings.stages:
            trial.state = "finished"
            trial.changes = [change for change in trial.changes if change[0] < trial.step]  # Later ones never acted.


def train_jobs(search: Search, jobs: list[Job], train_all: TrainAll) -> None:
    """Trains the jobs, and says which have no score. A run that fails is a result, and raises nothing."""
    prepare_folders(search.root, jobs)
    with contextlib.suppress(RunFailed):
        train_all(jobs)
    metric = search.settings.metric
    for job in jobs:
        if job.is_finished() and read_score(search, job.folder) is None:
            hint = suggestion(metric, {name for report in read_reports(job.folder) for name in report})
            say(f"{job.folder} has reported no {metric} so far.{hint} If it comes later in a run, use fewer stages.")


def read_score(search: Search, folder: Path) -> float | None:
    """The latest value of the search's metric in a run, or None if it has reported none."""
    values = (report.get(search.settings.metric) for report in reversed(read_reports(folder)))
    return next((value for value in values if isinstance(value, int | float)), None)


def has_lost_its_runs(search: Search, trial: Trial) -> bool:
    """Whether the runs of a trial that has ended no longer give the score that is stored for it."""
    if trial.state in ("training", "failed"):
        return False
    scores = [read_score(search, run_folder(search, trial, seed)) for seed in trial.seeds]
    return None in scores or [statistics.fmean(score or 0 for score in scores)] != trial.scores[-1:]


def _next_jobs(search: Search, trial: Trial) -> list[Job]:
    """The jobs of a trial's next stage, or none if it cannot go on."""
    # A population sets its first values too, so that a setting that cannot change is refused before anything trains.
    is_steered = trial.changes or (search.settings.method == "population" and not trial.scores)
    stage = Stage((len(trial.scores) + 1) / search.settings.stages, trial.latest_values if is_steered else {})
    try:
        jobs = [stage_job(search, run_folder(search, trial, seed), trial.values, seed, stage) for seed in trial.seeds]
    except OribiError as error:  # Its values, each of which is valid, do not go together.
        say(f"Trial {trial.number} is refused. {error}")
        return []
    if trial.changes and saved_step(jobs[0].folder) < trial.step:  # Its changes would come at other steps.
        say(f"Trial {trial.number} cannot go on, because its checkpoint of step {trial.step:,} is gone.")
        return []
    return jobs


def _copy_parent(search: Search, trial: Trial, trials: list[Trial]) -> None:
    """Gives a new member of a population its parent's whole run. The copy appears whole or not at all."""
    folder = folder_of(search, trial.number)
    if trial.parent is None or folder.exists():
        return
    parent, partial = trials[trial.parent], folder.with_name(folder.name + PARTIAL)
    source = run_folder(search, parent, parent.seeds[0])
    for path in (source, folder, partial):
        refuse_links(search.root, path)
    if parent.scores == trial.scores and saved_step(source) == trial.step:  # Otherwise the parent has moved on.
        shutil.rmtree(partial, ignore_errors=True)
        # Following a link would copy files from outside into a folder that may be passed on.
        shutil.copytree(source, partial / source.name, symlinks=True, ignore=_NOT_COPIED)
        partial.rename(folder)

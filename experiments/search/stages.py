"""Training trials for one more stage. Each run resumes in a process of its own, as a job of a sweep."""

import contextlib
import json
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

from oribi.errors import OribiError, RunFailed, suggestion
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.search.trials import Trial, folder_of
from oribi.experiments.storage.run_folder import PARTIAL, read_reports
from oribi.experiments.sweeps.jobs import Job
from oribi.experiments.terminal import say

TrainAll = Callable[[list[Job]], None]  # It marks the jobs that finish, and raises RunFailed if any does not.
_NOT_COPIED = shutil.ignore_patterns("wandb", ".wandb-id")  # or both would report as one run


def make_job(folder: Path, words: list[str], share: float, changes: Values) -> Job:
    """One that sets `changes`, and trains up to that share of the run's steps. Its first word says so."""
    return Job(folder, [json.dumps({"share": share, "changes": changes}), *words])


def run_folder(search: Search, trial: Trial, seed: int) -> Path:
    """That of one of its runs."""
    return folder_of(search, trial.number) / f"seed{seed}"


def train_a_stage(search: Search, trials: list[Trial], train_all: TrainAll) -> None:
    """Gives each trial its next score, or marks it as failed."""
    for trial in trials:
        _copy_parent(search, trial)
    jobs = [_next_jobs(search, trial) for trial in trials]
    with contextlib.suppress(RunFailed):  # Settings that diverge are a result, and the search goes on.
        train_all([job for own in jobs for job in own])
    for trial, own in zip(trials, jobs, strict=True):
        scores = [read_score(search, job) for job in own]
        if not scores or None in scores:
            trial.state = "failed"
            continue
        trial.scores.append(statistics.fmean(score for score in scores if score is not None))
        trial.step = read_reports(own[0].folder)[-1]["step"]
        if len(trial.scores) == search.settings.stages:
            trial.state = "finished"


def read_score(search: Search, job: Job) -> float | None:
    """The latest value of the metric, or None if the job has failed or has none."""
    if not job.is_finished():
        return None
    metric, reports = search.settings.metric, read_reports(job.folder)
    if values := [report[metric] for report in reports if metric in report]:
        return values[-1]
    hint = suggestion(metric, {name for report in reports for name in report})
    say(f"{job.folder} has reported no {metric} so far.{hint} If it comes later in a run, use fewer stages.")
    return None


def _next_jobs(search: Search, trial: Trial) -> list[Job]:
    """There are none if its values, each of which is valid, do not go together."""
    share = (len(trial.scores) + 1) / search.settings.stages
    changes = trial.latest_values if trial.changes else {}
    try:
        words = {seed: search.words(trial.values, seed) for seed in trial.seeds}
    except OribiError as error:
        say(f"Trial {trial.number} is refused. {error}")
        return []
    return [make_job(run_folder(search, trial, seed), own, share, changes) for seed, own in words.items()]


def _copy_parent(search: Search, trial: Trial) -> None:
    """With the weights come the optimiser, the replay and the logs. The copy appears whole or not at all."""
    folder = folder_of(search, trial.number)
    if trial.parent is not None and not folder.exists():
        partial = folder.with_name(folder.name + PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(folder_of(search, trial.parent), partial, ignore=_NOT_COPIED)
        partial.rename(folder)

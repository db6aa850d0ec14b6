"""Trials, and search.json, from which a search resumes.

Training trials for one more stage. Each run resumes in a process of its own, as a job of a sweep.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pydantic

from oribi.errors import OribiError, RunFailed, first_line, suggestion
from oribi.experiments.jobs import Job, Stage, prepare_folders, saved_step
from oribi.experiments.search.search_file import Range, Search, Values
from oribi.experiments.storage.run_folder import PARTIAL, read_reports, refuse_links, replacing
from oribi.experiments.terminal import say

TRIALS_FILE, TRIALS_FOLDER, WINNER_FOLDER = "search.json", "trials", "winner"
_FORMAT = 1
_OF_SCORING = {"search.metric", "search.minimize"}  # No run depends on these.


@dataclasses.dataclass
class Trial:
    """One choice of the varied settings, with a run for each of its seeds. The fields belong to the stored format."""

    number: int
    values: Values  # those that its runs began with
    seeds: list[int]
    state: Literal["training", "finished", "pruned", "replaced", "failed"] = "training"
    scores: list[float] = dataclasses.field(default_factory=list)  # after each stage, as the mean over its seeds
    step: int = 0  # where its last stage ended
    changes: list[tuple[int, Values]] = dataclasses.field(default_factory=list)  # each step, and the values from there
    parent: int | None = None  # the trial whose runs it has copied

    @property
    def latest_values(self) -> Values:
        """The values that the trial trains with now."""
        return self.changes[-1][1] if self.changes else self.values


def folder_of(search: Search, number: int) -> Path:
    """Where that trial's runs lie."""
    return search.root / TRIALS_FOLDER / str(number)


def merit(search: Search, trial: Trial) -> tuple[int, float]:
    """Higher is better: a trial that has come further, and then one with a better score."""
    score = trial.scores[-1] if trial.scores else 0.0
    return len(trial.scores), -score if search.settings.minimize else score


def save_trials(search: Search, trials: list[Trial]) -> None:
    """Replaces search.json."""
    record = {"format": _FORMAT, "definition": search.definition(), "trials": list(map(dataclasses.asdict, trials))}
    with replacing(search.root / TRIALS_FILE) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def load_trials(search: Search) -> list[Trial]:
    """The stored trials to go on from. Until one has a score there are none, and the search file may change."""
    trials, changed = _read_record(search)
    if not any(trial.scores for trial in trials):
        return []
    if changed:
        raise OribiError(
            f"{search.root} holds a search with other {', '.join(changed)}. "
            "To resume it, use the file as it was. For a new search, choose another out."
        )
    for number, trial in enumerate(trials):
        if not _could_be_drawn(search, trial, number):
            raise OribiError(
                f"{search.root / TRIALS_FILE} is damaged: trial {number} is not one of this search. Choose another out."
            )
    return trials


def set_outdated_runs_aside(search: Search) -> None:
    """Renames the runs that an earlier search file began, because they would resume with its settings."""
    folder, (_, changed) = search.root / TRIALS_FOLDER, _read_record(search)
    names = (folder.with_name(f"{TRIALS_FOLDER}.earlier-{number}") for number in itertools.count(1))
    if folder.exists() and set(changed) - _OF_SCORING:
        earlier = folder.rename(next(name for name in names if not os.path.lexists(name)))
        say(f"The file has changed, so the search begins anew. Its runs so far are kept in {earlier}.")


def _read_record(search: Search) -> tuple[list[Trial], list[str]]:
    """The trials in search.json, and the entries of the search file that have changed since it was written."""
    path = search.root / TRIALS_FILE
    if not path.exists():
        return [], []
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _FORMAT:
            raise OribiError(f"{path} is in format {record['format']}, and this Oribi reads {_FORMAT}. Upgrade it.")
        trials, before = pydantic.TypeAdapter(list[Trial]).validate_python(record["trials"]), dict(record["definition"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise OribiError(f"{path} is damaged or not Oribi's: {first_line(error)}. Choose another out.") from None
    now = search.definition()
    return trials, [name for name in before | now if before.get(name) != now.get(name)]


def _could_be_drawn(search: Search, trial: Trial, number: int) -> bool:
    """Whether a stored trial stays within the search file. Its values become flags, and its numbers become paths."""

    def is_allowed(name: str, value: Any, is_first: bool) -> bool:
        if not isinstance(variation := search.varied[name], Range):
            return is_first and value in variation
        return type(value) in (int, float) and (not is_first or variation.low <= value <= variation.high)

    tables = [trial.values, *(values for _, values in trial.changes)]
    is_a_population, stages = search.settings.method == "population", search.settings.stages
    return (
        trial.number == number
        and (trial.parent is None or 0 <= trial.parent < number)
        and (is_a_population or (trial.parent is None and not trial.changes))
        and trial.seeds in ([[seed] for seed in search.seeds] if is_a_population else [search.seeds])
        and (len(trial.scores) == stages if trial.state == "finished" else len(trial.scores) < stages)
        and all(table.keys() == search.varied.keys() for table in tables)
        and all(is_allowed(name, value, table is tables[0]) for table in tables for name, value in table.items())
    )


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

"""Running a search: its trials stage by stage, then the winner on fresh seeds, and the report.

Each stage of each run is a job, which resumes the run in a process of its own. The report is best.toml, a page, a
table and a figure. All but the figure are rewritten after every stage, so a search that stops keeps them.
"""

import contextlib
import functools
import os
import re
import shlex
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from oribi.errors import OribiError, RunFailed, first_line, suggestion
from oribi.experiments.flags import Values
from oribi.experiments.jobs import LOG, Job, prepare_folders, saved_step
from oribi.experiments.reports.figures import (
    Figure,
    Styles,
    count_along,
    make_logarithmic,
    panels,
    save_figure,
    shortened,
)
from oribi.experiments.reports.statistics import estimate, mean
from oribi.experiments.reports.tables import (
    Table,
    escape,
    readable,
    show_estimate,
    show_number,
    show_some,
    show_value,
)
from oribi.experiments.search.methods import Method, importances, keep_quiet, make_method
from oribi.experiments.search.trials import (
    TRIALS_FILE,
    TRIALS_FOLDER,
    Range,
    Search,
    Trial,
    Variation,
    load_trials,
    refuse_idle_settings,
    save_trials,
    set_outdated_runs_aside,
)
from oribi.experiments.storage.run_folder import PARTIAL, locked, read_reports, refuse_links, replacing
from oribi.experiments.terminal import say

TrainAll = Callable[[list[Job]], None]  # marks the jobs that finish, and raises RunFailed if any does not
_WINNER_FOLDER = "winner"
_REPORT_FILES = _BEST_FILE, _PAGE_FILE, _FIGURE_FILE, _TABLE_FILE = "best.toml", "search.md", "search.png", "trials.csv"
_FAILURES_BEFORE_GIVING_UP = 4
_NOT_COPIED = shutil.ignore_patterns("wandb", ".wandb-id")  # A copy would report to its parent's W&B run.
_FEWEST_TRIALS_TO_COMPARE = 8
_PAIR_OVER_FOUR_LINES = re.compile(r"\[\n +(\d+),\n +(\S+),\n +\]")  # as tomli_w writes each point of a schedule
_DOTS: Styles = {
    "finished": {"color": "#0072B2", "marker": "o", "linestyle": ""},
    "ended early, at its last score": {"color": "#999999", "marker": "x", "linestyle": ""},
}
_LINES: Styles = {"the winner": {"color": "#D55E00", "zorder": 3}, "the others": {"color": "#BBBBBB", "linewidth": 1}}


def run_search(search: Search, train_all: TrainAll) -> None:
    """Trains the trials and then the winner's fresh seeds. The report follows them, whatever ends the search."""
    keep_quiet()
    method = make_method(search)
    _refuse_to_replace(search)
    if not load_trials(search):
        refuse_idle_settings(search)
    with locked(search.root, "search"):
        trials = run_trials(method, train_all, on_save=functools.partial(_write_report, method))
        winner = _find_winner(method, trials)
        if not winner:
            raise RunFailed(f"No trial in {search.root} has finished. For a new search, choose another out.")
        try:
            _train_jobs(search, list(winner.fresh_jobs.values()), train_all)
        finally:
            _write_report(method, trials, with_figure=True)
    print(*_findings(search, trials, winner), sep="\n")
    command = shlex.join(["oribi", "train", search.agent, f"--config={search.root / _BEST_FILE}"])
    print(f"The report is {search.root / _PAGE_FILE}. To train it again: {command}")
    if None in _fresh_scores(search, winner).values():
        raise RunFailed("The winner has failed on a fresh seed. The same command tries it again.")


def run_trials(method: Method, train_all: TrainAll, on_save: Callable[[list[Trial]], None]) -> list[Trial]:
    """Trains on from the stored trials, stage by stage, until the method has no more. Calls `on_save` before each."""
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
        _train_a_stage(search, trials, training, train_all)
        method.review(trials, training)
        save_trials(search, trials)
        for trial in training:
            say(_describe(search, trial))
        enough_to_tell = len(trials) >= min(_FAILURES_BEFORE_GIVING_UP, search.settings.trials)
        if enough_to_tell and all(trial.state in ("failed", "replaced") for trial in trials):
            on_save(trials)
            raise RunFailed("Every trial has failed, for the reasons above. The same command tries them again.")


def _training(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.state == "training"]


def _describe(search: Search, trial: Trial) -> str:
    score = f", {search.settings.metric} {show_number(trial.scores[-1])}" if trial.scores else ""
    return f"Trial {trial.number}: {len(trial.scores)} of {search.settings.stages} stages{score}, {trial.state}."


def _train_a_stage(search: Search, trials: list[Trial], training: list[Trial], train_all: TrainAll) -> None:
    """Gives each trial in `training` its next score, or marks it as failed."""
    for trial in training:
        _copy_parent(search, trial, trials)
    jobs = [_next_jobs(search, trial) for trial in training]
    _train_jobs(search, [job for own in jobs for job in own], train_all)
    for trial, own in zip(training, jobs, strict=True):
        scores = [_read_score(search, job.out) for job in own if job.is_finished()]
        if len(scores) < len(trial.seeds) or None in scores:  # A mean over the seeds that survived would be too good.
            trial.state = "failed"
            continue
        trial.scores.append(statistics.fmean(score for score in scores if score is not None))
        trial.step = read_reports(own[0].out)[-1]["step"]
        if len(trial.scores) == search.settings.stages:
            trial.state = "finished"
            trial.changes = [change for change in trial.changes if change[0] < trial.step]  # Later ones never acted.


def _train_jobs(search: Search, jobs: list[Job], train_all: TrainAll) -> None:
    """Trains the jobs, and says which have no score. A run that fails is a result, and raises nothing."""
    prepare_folders(search.root, jobs)
    with contextlib.suppress(RunFailed):
        train_all(jobs)
    metric = search.settings.metric
    for job in jobs:
        if job.is_finished() and _read_score(search, job.out) is None:
            hint = suggestion(metric, {name for report in read_reports(job.out) for name in report})
            say(f"{job.out} has reported no {metric} so far.{hint} If it comes later in a run, use fewer stages.")


def _read_score(search: Search, folder: Path) -> float | None:
    """The latest value of the search's metric in a run, or None if it has reported none."""
    values = (report.get(search.settings.metric) for report in reversed(read_reports(folder)))
    return next((value for value in values if isinstance(value, int | float)), None)


def _has_lost_its_runs(search: Search, trial: Trial) -> bool:
    """Whether the runs of a trial that has ended no longer give the score that is stored for it."""
    if trial.state in ("training", "failed"):
        return False
    scores = [_read_score(search, search.run_folder(trial, seed)) for seed in trial.seeds]
    return None in scores or [statistics.fmean(score or 0 for score in scores)] != trial.scores[-1:]


def _next_jobs(search: Search, trial: Trial) -> list[Job]:
    """The jobs of a trial's next stage, or none if it cannot go on."""
    # A population sets its first values too, so that a setting that cannot change is refused before anything trains.
    sets_values = trial.changes or (search.settings.method == "population" and not trial.scores)
    changes = trial.latest_values if sets_values else {}
    until = (len(trial.scores) + 1) / search.settings.stages
    folders = {seed: search.run_folder(trial, seed) for seed in trial.seeds}
    try:
        jobs = [search.job(trial.values, seed, out=out, until=until, changes=changes) for seed, out in folders.items()]
    except OribiError as error:  # Its values, each of which is valid, do not go together.
        say(f"Trial {trial.number} is refused. {error}")
        return []
    if trial.changes and saved_step(jobs[0].out) < trial.step:  # Its changes would come at other steps.
        say(f"Trial {trial.number} cannot go on, because its checkpoint of step {trial.step:,} is gone.")
        return []
    return jobs


def _copy_parent(search: Search, trial: Trial, trials: list[Trial]) -> None:
    """Gives a new member of a population its parent's whole run. The copy appears whole or not at all."""
    folder = search.run_folder(trial, trial.seeds[0]).parent
    if trial.parent is None or folder.exists():
        return
    parent, partial = trials[trial.parent], folder.with_name(folder.name + PARTIAL)
    source = search.run_folder(parent, parent.seeds[0])
    for path in (source, folder, partial):
        refuse_links(search.root, path)
    if parent.scores == trial.scores and saved_step(source) == trial.step:  # Otherwise the parent has moved on.
        shutil.rmtree(partial, ignore_errors=True)
        # Following a link would copy files from outside into a folder that may be passed on.
        shutil.copytree(source, partial / source.name, symlinks=True, ignore=_NOT_COPIED)
        partial.rename(folder)


class _Winner(NamedTuple):
    """The best trial that has finished."""

    trial: Trial
    values: Values  # the varied settings with which a new run repeats it
    # Luck has helped to make it the winner, so its score is too high. It trains again on new seeds for a fair one.
    fresh_jobs: dict[int, Job]  # by seed


def _find_winner(method: Method, trials: list[Trial]) -> _Winner | None:
    """The winner among the trials so far, or None if none has finished."""
    search = method.search
    if not (finished := [trial for trial in trials if trial.state == "finished"]):
        return None
    best = max(finished, key=search.merit)
    values, first = method.settings_to_repeat(best), max(search.seeds) + 1
    folder = search.root / _WINNER_FOLDER / str(best.number)
    seeds = range(first, first + search.settings.fresh_seeds)
    jobs = {seed: search.job(values, seed, out=folder / f"seed{seed}", until=1.0) for seed in seeds}
    return _Winner(best, values, jobs)


def _fresh_scores(search: Search, winner: _Winner) -> dict[int, float | None]:
    """The winner's score on each fresh seed, or None where that run has not finished with one."""
    return {
        seed: _read_score(search, job.out) if job.is_finished() else None for seed, job in winner.fresh_jobs.items()
    }


# The report


def _write_report(method: Method, trials: list[Trial], with_figure: bool = False) -> None:
    """Replaces best.toml, the table, the page and the figure with what holds for the trials so far."""
    search, winner = method.search, _find_winner(method, trials)
    for name in _REPORT_FILES:
        (search.root / name).unlink(missing_ok=True)  # It may be a link, and it must not outlast its trials.
    rows = [_row(search, trial) for trial in sorted(trials, key=search.merit, reverse=True)]
    Table.of(rows).write_csv(search.root / _TABLE_FILE)
    if winner:
        _write_best(search, winner)
    parts = [f"# Search: {escape(search.agent)} on {escape(readable(search.env))}"]
    parts += [escape(readable(text)) for text in _findings(search, trials, winner)]
    if winner:
        parts.append(f"The settings of trial {winner.trial.number} are in [{_BEST_FILE}]({_BEST_FILE}).")
    if method.compares_settings:
        parts += ["## Which settings mattered", *_importance_paragraphs(search, trials)]
        draw = functools.partial(_draw_scores, search, trials)
    else:
        parts.append("## How the settings changed")
        draw = functools.partial(_draw_histories, search, trials, winner.trial if winner else None)
    parts.append(_save_figure(search, draw) if with_figure else "The figure is drawn when the search ends.")
    shown = [{name: _shown(value) for name, value in row.items()} for row in rows]
    parts += ["## Trials, best first", Table.of(shown).markdown()]
    with replacing(search.root / _PAGE_FILE) as file:
        file.write(("\n\n".join(parts) + "\n").encode())


def _refuse_to_replace(search: Search) -> None:
    """Raises if the folder has files that a search would replace, and that no search has written."""
    for name in (*_REPORT_FILES, TRIALS_FOLDER, _WINNER_FOLDER):
        if os.path.lexists(search.root / name) and not (search.root / TRIALS_FILE).exists():
            raise OribiError(
                f"{search.root / name} is not part of a search, and would be replaced. Choose another out."
            )


def _summary(search: Search, winner: _Winner) -> str:
    """The winner's scores in words. A mean over the fresh seeds is given only if all of them have a score."""
    metric, trial, scores = search.settings.metric, winner.trial, _fresh_scores(search, winner)
    text = f"Trial {trial.number} won, with a last {metric} of {show_number(trial.scores[-1])} in the search."
    if not scores:
        return f"{text} That is likely too high, and fresh_seeds would correct it."
    each = ", ".join(f"{show_number(score)} with seed {seed}" for seed, score in scores.items() if score is not None)
    each = f" The fresh seeds scored {each}." if each else ""
    if missing := [seed for seed, score in scores.items() if score is None]:
        log = winner.fresh_jobs[missing[0]].out.relative_to(search.root) / LOG
        return (
            f"{text} That is likely too high. There is no mean on fresh seeds, because {len(missing)} of "
            f"{len(scores)} failed or did not finish: seed {show_some(missing)}. See {log}.{each}"
        )
    interval = estimate(mean, [np.array(list(scores.values()))])
    text += f" On {len(scores)} fresh seed(s) its mean is {show_estimate(interval)}."
    return f"{text} In brackets is the mean's 95% bootstrap interval.{each}" if len(scores) > 1 else text


def _write_best(search: Search, winner: _Winner) -> None:
    text = tomli_w.dumps({"env": search.env} | search.fixed | winner.values)
    text = _PAIR_OVER_FOUR_LINES.sub(r"[\1, \2]", text)
    with replacing(search.root / _BEST_FILE) as file:
        file.write(f"# Trial {winner.trial.number} of a search, for oribi train AGENT --config FILE.\n{text}".encode())


def _findings(search: Search, trials: list[Trial], winner: _Winner | None) -> list[str]:
    """Paragraphs that say who won, and what is unfinished, has failed or is lost."""
    if any(trial.state == "training" for trial in trials):
        lead = f" Of the trials that have finished, trial {winner.trial.number} leads." if winner else ""
        paragraphs = [f"The search is unfinished, and the same command goes on.{lead}"]
    else:
        paragraphs = [_summary(search, winner) if winner else "No trial has finished."]
    if failed := [trial.number for trial in trials if trial.state == "failed"]:
        paragraphs.append(f"These trials failed: {show_some(failed, 20)}. See {TRIALS_FOLDER}/N/seedS/{LOG}.")
    if lost := [trial.number for trial in trials if _has_lost_its_runs(search, trial)]:
        paragraphs.append(
            f"The runs of these trials were removed or changed after they were scored: {show_some(lost, 20)}. "
            f"Their scores are those that {TRIALS_FILE} has kept."
        )
    return paragraphs


def _save_figure(search: Search, draw: Callable[[], Figure]) -> str:
    """Returns the line of the page that shows the figure, or that says why there is none."""
    try:
        save_figure(draw, search.root / _FIGURE_FILE)
    except Exception as error:  # The page and the table matter more.
        say(failure := f"The figure could not be drawn: {readable(first_line(error))}")
        return escape(failure)
    return f"![A panel for each setting]({_FIGURE_FILE})"


def _importance_paragraphs(search: Search, trials: list[Trial]) -> list[str]:
    ended = [trial for trial in trials if trial.state != "training"]
    if len(ended) < _FEWEST_TRIALS_TO_COMPARE:
        return [f"It takes at least {_FEWEST_TRIALS_TO_COMPARE} trials to tell."]
    if not (shares := importances(search, ended)):
        return ["Too many trials have the same score to tell."]
    return [
        "A setting's share is large if the best quarter of the trials agree on it more than all trials do. It holds "
        f"for these ranges alone, and is a rough guide from {len(ended)} trials.",
        Table.of([{"setting": name, "share": f"{share:.0%}"} for name, share in shares.items()]).markdown(),
    ]


def _row(search: Search, trial: Trial) -> dict[str, Any]:
    score = trial.scores[-1] if trial.scores else None
    row = {"trial": trial.number, "state": trial.state, "step": trial.step, "score": score, "copy_of": trial.parent}
    return row | {
        f"setting/{name}" if name in row else name: value if isinstance(value, int | float) else show_value(value)
        for name, value in trial.latest_values.items()
    }


def _shown(value: Any) -> str | None:
    if value is None:
        return None
    return f"{value:.4g}" if isinstance(value, float) else show_value(value)


def _draw_scores(search: Search, trials: list[Trial]) -> Figure:
    """A panel for each setting, with the trials' scores against its values."""
    figure, all_axes = panels(list(search.varied), _DOTS)
    finished_style, ended_style = _DOTS.values()
    for axes, (name, variation) in zip(all_axes, search.varied.items(), strict=True):
        for trial in (trial for trial in trials if trial.scores):
            place = trial.values[name] if isinstance(variation, Range) else variation.index(trial.values[name])
            axes.plot(place, trial.scores[-1], **finished_style if trial.state == "finished" else ended_style)
        _mark_values(axes, variation)
        axes.set_ylabel(search.settings.metric)
    return figure


def _draw_histories(search: Search, trials: list[Trial], winner: Trial | None) -> Figure:
    """A panel for each setting, with its values over the steps of each trial."""
    figure, all_axes = panels(list(search.varied), _LINES)
    winners_style, others_style = _LINES.values()
    for axes, (name, variation) in zip(all_axes, search.varied.items(), strict=True):
        for trial in trials:
            points = [(0, trial.values), *trial.changes, (trial.step, trial.latest_values)]
            steps, values = [step for step, _ in points], [values[name] for _, values in points]
            axes.step(steps, values, where="post", **winners_style if trial is winner else others_style)
        if isinstance(variation, Range) and variation.log:
            make_logarithmic(axes, "y")
        count_along(axes, "steps")
    return figure


def _mark_values(axes: Any, variation: Variation) -> None:
    if not isinstance(variation, Range):
        axes.set_xticks(range(len(variation)), [shortened(show_value(value)) for value in variation])
    elif variation.log:
        make_logarithmic(axes, "x")

"""Finding runs, and reading one metric of each. An odd run is left out by name."""

import dataclasses
from pathlib import Path

import numpy as np

from oribi.errors import OribiError, suggestion
from oribi.experiments.reports.reading import episodes
from oribi.experiments.reports.reading.evaluations import StoredEvaluation, read_evaluation
from oribi.experiments.reports.reading.metrics import Metrics, read_metrics
from oribi.experiments.reports.reading.runs import StoredRun, read_run, tell_variants_apart
from oribi.experiments.reports.text import Notes, readable, show_some
from oribi.experiments.storage.run_folder import METRICS_FILE

TRAINING_RETURN = "episode_return"
STORED_EVALUATION = "stored_evaluation"
COLUMN_OF_THE_LOG = {TRAINING_RETURN: "return", "episode_length": "length"}  # for the metrics that have a window
USUAL_WINDOW = 100
_MOST_WINDOWS = 1_000  # on one curve
_LEAST_SHARE_LOGGED = 0.9  # A live or killed run's log may be a little behind its metrics.
_LONGEST_WAIT = 0.1  # the share of a run for which its score may rest on the games of an earlier start
_WHEN_REPORTED = {
    TRAINING_RETURN: " It comes once an episode has ended.",
    "evaluation_return": " It comes from training with evaluate_every.",
    STORED_EVALUATION: " It comes from oribi eval on the folder of the runs.",
}


@dataclasses.dataclass(frozen=True)
class Curve:
    """One metric of one run, at one or more steps."""

    run: StoredRun
    finished: bool
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    from_games: bool = False  # whether the values come from the episode log
    evaluation: StoredEvaluation | None = None


def thinned(length: int, most: int) -> np.ndarray:
    """Up to `most` evenly spread indices, with the first and the last."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def find_runs(paths: list[Path], notes: Notes) -> list[StoredRun]:
    """Every run in or below `paths`. There is at least one."""
    try:
        for path in paths:
            if not path.is_dir():
                raise OribiError(f"{path} is not a folder. Give the folder of a run, or one that holds runs.")
        # Runs are found by their metrics, because editors and other tools leave files named settings.json too.
        folders = {found.parent.resolve() for path in paths for found in path.rglob(METRICS_FILE) if found.is_file()}
    except OSError as error:
        raise OribiError(f"Cannot read {error.filename}: {error.strerror}.") from None
    runs = []
    for folder in sorted(folders):
        try:
            runs += read_run(folder)
        except OribiError as error:
            notes.add(f"{folder} is left out. {error}")
    if not runs:
        raise OribiError(f"There are no runs in {', '.join(map(str, paths))}{' that can be read' if folders else ''}.")
    return tell_variants_apart(runs)


def read_curves(runs: list[StoredRun], metric: str, window: int, notes: Notes) -> list[Curve]:
    """The curves of those runs that have reported `metric`. There is at least one."""
    curves, silent, names = [], [], set()
    faults: dict[str, dict[Path, None]] = {}
    for run in runs:
        try:
            metrics = read_metrics(run.folder, _name_in_reports(metric, run), notes)
            curve = _curve(run, metrics, metric, window, notes) if len(metrics.steps) else None
        except OribiError as error:
            notes.add(f"{run.folder} is left out. {error}")
            continue
        for line in metrics.diagnosis.faults(run.settings).values():
            faults.setdefault(line, {})[run.folder] = None
        names |= set(map(readable, metrics.names))
        if curve:
            curves.append(curve)
        else:
            silent.append(run.folder)
    for line, folders in faults.items():
        notes.add(f"{show_some(folders)}: {line}")
    if not curves:
        hint = _WHEN_REPORTED.get(metric) or suggestion(metric, {*names, STORED_EVALUATION} - {metric})
        known = f" They have: {', '.join(sorted(names))}." if names else ""
        raise OribiError(f"No run has reported {metric}.{hint or known}")
    if silent:
        notes.add(f"{len(silent)} run(s) have not reported {metric} and are left out: {show_some(silent)}.")
    return curves


def _name_in_reports(metric: str, run: StoredRun) -> str:
    """Scores are reported for each task. Any other metric is the whole run's."""
    is_by_task = metric in (*COLUMN_OF_THE_LOG, "evaluation_return") or metric.startswith("evaluation_info/")
    return f"{metric}/{run.share.name}" if run.share and is_by_task else metric


def _curve(run: StoredRun, metrics: Metrics, metric: str, window: int, notes: Notes) -> Curve | None:
    if metric == STORED_EVALUATION:
        return _from_evaluation(run, metrics)
    if metric in COLUMN_OF_THE_LOG:
        try:
            if curve := _from_games(run, metrics, COLUMN_OF_THE_LOG[metric], window, notes):
                return curve
        except OribiError as error:
            notes.add(f"{error} The run's curve is taken from {METRICS_FILE}.")
    return _where_known(run, metrics, np.arange(len(metrics.steps)), metrics.values)


def _where_known(run: StoredRun, metrics: Metrics, reports: np.ndarray, values: np.ndarray) -> Curve | None:
    """`values` belong to the reports with these indices."""
    known = ~np.isnan(values)
    if not known.any():
        return None
    finished = bool(metrics.steps[-1] >= run.steps)
    return Curve(run, finished, metrics.steps[reports[known]], metrics.seconds[reports[known]], values[known])


def _from_evaluation(run: StoredRun, metrics: Metrics) -> Curve | None:
    evaluation = read_evaluation(run.folder, run.share.name if run.share else None)
    if evaluation is None:
        return None
    # A run that has trained on since its latest checkpoint was evaluated has no final score yet.
    reached = evaluation.step if evaluation.checkpoint == "latest" else metrics.steps[-1]
    steps = np.array([float(evaluation.step)])
    seconds = np.interp(steps, metrics.steps, metrics.seconds)
    return Curve(run, bool(reached >= run.steps), steps, seconds, np.array([evaluation.mean]), evaluation=evaluation)


def _from_games(run: StoredRun, metrics: Metrics, column: str, window: int, notes: Notes) -> Curve | None:
    games = episodes.read_games(run.folder, run.num_envs, column, with_tasks=bool(run.share))
    games = games[games["step"] <= metrics.steps[-1]]
    if not len(games):
        return None
    starts = [start.step for start in run.starts]
    # A run that an older release began has no log of its first start.
    logged_since = max((step for step in starts if step < games["step"][0]), default=0)
    if not logged_since and len(games) < _LEAST_SHARE_LOGGED * metrics.episodes:
        log = run.folder / episodes.EPISODES_FOLDER
        raise OribiError(f"{log} holds only {len(games):,} of {metrics.episodes:,.0f} games.")
    num_envs = run.num_envs
    if run.share:
        games, num_envs = games[games["task"] == run.share.position], run.share.num_envs
        if not (len(games) and num_envs):
            return None

    reports = thinned(len(metrics.steps), _MOST_WINDOWS)
    steps = metrics.steps[reports]
    values = episodes.balanced_means(games, num_envs, starts, steps, window)
    last_start = max((step for step in starts if step < steps[-1]), default=0)
    waiting = num_envs - len(np.unique(games["env"][games["step"] > last_start]))
    if np.isnan(values[-1]) or (waiting and steps[-1] - last_start > _LONGEST_WAIT * steps[-1]):
        values = episodes.latest_means(games, steps, window)
        notes.add(
            f"{run.folder}: {waiting:,} of {num_envs:,} envs have not finished a game since step {last_start:,}, "
            "so its curve favours short games."
        )
    if logged_since:
        values = np.where(steps <= logged_since, metrics.values[reports], values)
    curve = _where_known(run, metrics, reports, values)
    return curve and dataclasses.replace(curve, from_games=True)

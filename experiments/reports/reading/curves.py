"""Finding runs, and reading one metric of each. An odd run is left out by name."""

import dataclasses
from pathlib import Path

import numpy as np

from oribi.errors import OribiError, suggestion
from oribi.experiments.reports.reading import episodes
from oribi.experiments.reports.reading.evaluations import EVALUATION_FILE, StoredEvaluation, read_evaluation
from oribi.experiments.reports.reading.metrics import Metrics, is_number, read_metrics
from oribi.experiments.reports.reading.runs import StoredRun, read_run
from oribi.experiments.reports.reading.variants import tell_variants_apart
from oribi.experiments.reports.text import Notes, readable, show_some
from oribi.experiments.storage.run_folder import EPISODES_FOLDER, METRICS_FILE

TRAINING_RETURN = "episode_return"
STORED_EVALUATION = "stored_evaluation"
COLUMN_OF_THE_LOG = {TRAINING_RETURN: "return", "episode_length": "length"}  # for the metrics that have a window
_MOST_WINDOWS = 1_000  # on one curve
_LEAST_SHARE_LOGGED = 0.9  # A live or killed run's log may be a little behind its metrics.
_WHEN_REPORTED = {
    TRAINING_RETURN: " It comes once the envs have finished an episode each.",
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
    from_log: bool = False  # whether the values come from the episode log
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


def read_curves(runs: list[StoredRun], metric: str, window: int | None, notes: Notes) -> list[Curve]:
    """The curves of those runs that have reported `metric`. There is at least one."""
    curves, silent, names, left_out = [], [], set(), []
    faults: dict[str, dict[Path, None]] = {}
    for run in runs:
        try:
            metrics = read_metrics(run.folder, _name_in_reports(metric, run), notes)
            curve = _curve(run, metrics, metric, window, notes) if len(metrics.steps) else None
        except OribiError as error:
            left_out.append(f"{run.folder} is left out. {error}")
            notes.add(left_out[-1])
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
    if left_out and not curves:
        raise OribiError(readable(f"No run has a usable {metric}. {left_out[0]}"))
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


def _curve(run: StoredRun, metrics: Metrics, metric: str, window: int | None, notes: Notes) -> Curve | None:
    if metric == STORED_EVALUATION:
        return _from_evaluation(run, metrics)
    if metric not in COLUMN_OF_THE_LOG:
        return _where_known(run, metrics, metrics.steps, metrics.values)
    try:
        log, logged_since = _read_log(run, metrics, COLUMN_OF_THE_LOG[metric])
    except OribiError as error:
        notes.add(f"{error} The run's curve is taken from {METRICS_FILE}.")
        log, logged_since = np.empty(0), 0
    curve = _from_log(run, metrics, log, logged_since, window, notes) if len(log) else _from_running_means(run, metrics)
    if curve and curve.steps[-1] < (1 - episodes.RECENT_SHARE) * metrics.steps[-1]:
        cause = "too few episodes end after that" if curve.from_log else "its last mean is of episodes from about then"
        notes.add(f"{run.folder}: its curve ends at step {curve.steps[-1]:,.0f}, because {cause}.")
    return curve


def _where_known(run: StoredRun, metrics: Metrics, steps: np.ndarray, values: np.ndarray) -> Curve | None:
    known = ~np.isnan(values)
    if not known.any():
        return None
    finished = bool(metrics.steps[-1] >= run.steps)
    return Curve(run, finished, steps[known], np.interp(steps[known], metrics.steps, metrics.seconds), values[known])


def _from_evaluation(run: StoredRun, metrics: Metrics) -> Curve | None:
    evaluation = read_evaluation(run.folder)
    score = evaluation.tasks.get(run.share.name) if evaluation and run.share else evaluation
    if evaluation is None or score is None:
        return None
    if not evaluation.is_current(run.folder, (metrics.steps[-1], metrics.seconds[-1])):
        raise OribiError(
            f"Its {EVALUATION_FILE} is of step {evaluation.step:,}, and the run has trained since. "
            "Run oribi eval again on the folder of the runs."
        )
    if not is_number(score.mean):
        raise OribiError(f"Its {EVALUATION_FILE} has a mean return of {score.mean}.")
    # It takes all of a run's steps to find its best checkpoint.
    step = metrics.steps[-1] if evaluation.checkpoint == "best" else float(evaluation.step)
    steps, values = np.array([step]), np.array([score.mean])
    seconds = np.interp(steps, metrics.steps, metrics.seconds)
    return Curve(run, bool(step >= run.steps), steps, seconds, values, evaluation=evaluation)


def _from_running_means(run: StoredRun, metrics: Metrics) -> Curve | None:
    """The means in metrics.jsonl are of each host's last 100 episodes, which may have ended long before the report.

    Such a mean is moved back, until the middle one of those episodes lies within the recent steps of its point.
    """
    size = episodes.USUAL_WINDOW * run.hosts * (run.share.tasks if run.share else 1)
    middle = metrics.steps[np.searchsorted(metrics.episodes, metrics.episodes - np.minimum(metrics.episodes, size) / 2)]
    moved = np.minimum(metrics.steps, np.ceil(middle / (1 - episodes.RECENT_SHARE)))
    steps = np.where((metrics.episodes > 0) & (middle > 0), moved, metrics.steps)
    is_last_at_its_step = np.append(np.diff(steps) > 0, True)
    return _where_known(run, metrics, steps[is_last_at_its_step], metrics.values[is_last_at_its_step])


def _read_log(run: StoredRun, metrics: Metrics, column: str) -> tuple[np.ndarray, int]:
    """The run's episodes, and the step at which their log begins. Raises if it is damaged or cut short."""
    log = episodes.read_games(run.folder, run.num_envs, column, with_tasks=bool(run.share))
    log = log[log["step"] <= metrics.steps[-1]]
    if not len(log):
        return log, 0
    # A run that an older release began has no log of its first start.
    logged_since = max((start.step for start in run.starts if start.step < log["step"][0]), default=0)
    expected = metrics.episodes[-1] - metrics.episodes[metrics.steps <= logged_since].max(initial=0)
    if len(log) < _LEAST_SHARE_LOGGED * expected:
        raise OribiError(f"{run.folder / EPISODES_FOLDER} holds only {len(log):,} of {expected:,.0f} episodes.")
    return log, logged_since


def _from_log(
    run: StoredRun, metrics: Metrics, log: np.ndarray, logged_since: int, window: int | None, notes: Notes
) -> Curve | None:
    log = log[log["task"] == run.share.position] if run.share else log
    if not len(log):
        return None
    num_envs = episodes.count_playing_envs(log, (run.share or run).num_envs, run.players)
    steps = metrics.steps[thinned(len(metrics.steps), _MOST_WINDOWS)]
    wanted = episodes.episodes_per_env(log, num_envs, steps, window)
    values = episodes.balanced_means(log, num_envs, [start.step for start in run.starts], steps, wanted)
    if logged_since and (earlier := _from_running_means(run, metrics)):
        kept, later = earlier.steps <= logged_since, steps > logged_since
        steps, values = np.append(earlier.steps[kept], steps[later]), np.append(earlier.values[kept], values[later])
    curve = _where_known(run, metrics, steps, values)
    if curve is None:
        raise OribiError(
            "Too many of its envs have yet to finish an episode, and the first to end are the short ones. "
            f"Train for longer, or run oribi eval and report {STORED_EVALUATION}."
        )
    if (waiting := num_envs - len(np.unique(log["env"]))) > 0:
        notes.add(f"{run.folder}: {waiting:,} of {num_envs:,} envs have not finished an episode, and do not count.")
    return dataclasses.replace(curve, from_log=True)

"""Keeping a run's logs in line with its checkpoints: never behind one, and cut back to it when the run resumes."""

import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from oribi.errors import OribiError
from oribi.experiments.storage.run_folder import CHANGES_FILE, EPISODES_FOLDER, METRICS_FILE, parse_report, read_reports
from oribi.experiments.storage.saving import event_files
from oribi.experiments.storage.saving.checkpoints import Checkpoints

_EVALUATION_FILE = "evaluation.json"
_log = logging.getLogger("oribi")


def sync(run: Path) -> None:
    """Waits until the logs are on the disk, so that a power cut cannot leave them behind the next checkpoint."""
    for path in (run / METRICS_FILE, run / CHANGES_FILE, *(run / EPISODES_FOLDER).glob("*.csv")):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def cut_back(run: Path, step: int) -> None:
    """Drops what was logged after that step, because those steps will be taken again."""
    _truncate(run / METRICS_FILE, step, _step_of_report)
    _truncate(run / CHANGES_FILE, step, _step_of_report)
    for file in (run / EPISODES_FOLDER).glob("*.csv"):
        _truncate(file, step, _step_of_episode)
    event_files.cut_back(run, step)
    evaluation = run / _EVALUATION_FILE
    if evaluation.is_file() and _step_of_report(evaluation.read_bytes()) > step:
        evaluation.unlink()  # The run will reach that step with other weights.


def set_aside(run: Path, total_steps: int) -> None:
    """Renames the logs of a run that has no checkpoint and must begin again. Refuses if that run was finished."""
    reports = read_reports(run)
    if not reports:
        cut_back(run, 0)
        (run / CHANGES_FILE).unlink(missing_ok=True)
        return
    if reports[-1]["step"] >= total_steps and Checkpoints(run).were_removed():
        raise OribiError(
            f"{run} holds a finished run whose checkpoints are gone, so it cannot go on. Its metrics are kept. "
            "To train it again, choose another out or remove the folder."
        )
    suffix = next(f".earlier-{n}" for n in itertools.count(1) if not any(run.glob(f"*.earlier-{n}")))
    for name in (EPISODES_FOLDER, event_files.FOLDER, _EVALUATION_FILE, CHANGES_FILE, METRICS_FILE):
        if (run / name).exists():
            (run / name).rename(run / f"{name}{suffix}")
    _log.warning(
        f"{run} had reached step {reports[-1]['step']:,} but has no whole checkpoint, so it begins again. "
        f"Its metrics are kept in {METRICS_FILE}{suffix}."
    )


def _truncate(file: Path, last_step: int, step_of: Callable[[bytes], int]) -> None:
    """In place, which needs no free space. A killed run may have left half a line, and that goes too."""
    if not file.is_file():
        return
    with file.open("rb") as lines:
        kept = itertools.takewhile(lambda line: line.endswith(b"\n") and step_of(line) <= last_step, lines)
        size = sum(map(len, kept))
    if size < file.stat().st_size:
        os.truncate(file, size)


def _step_of_report(line: bytes) -> int:
    report = parse_report(line)
    return report["step"] if report else 0  # A line of the user's own stays.


def _step_of_episode(line: bytes) -> int:
    first_column, _, _ = line.partition(b",")
    return int(first_column) if first_column.isdigit() else 0

"""One metric from metrics.jsonl, read line by line because the file may be far larger than memory allows."""

import array
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.diagnosis import Diagnosis
from oribi.experiments.reports.text import Notes
from oribi.experiments.storage.run_folder import METRICS_FILE

LARGEST = 1e40  # Beyond any float32, and far enough from the largest float64 for sums and axes.


@dataclasses.dataclass(frozen=True)
class Metrics:
    """An entry for each report of a run, in the order of their steps."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray  # NaN where the report lacks the metric
    names: set[str]  # of all metrics in the file
    episodes: np.ndarray  # how many had ended, or 0 if the reports do not say
    diagnosis: Diagnosis


def is_number(value: Any) -> bool:
    """Whether it is one that can be averaged and drawn. NaN is not."""
    return type(value) in (int, float) and abs(value) < LARGEST


def read_metrics(folder: Path, metric: str, notes: Notes) -> Metrics:
    """Passes over lines that are not reports, with a note."""
    path = folder / METRICS_FILE
    rows, names, episodes = array.array("d"), set[str](), 0.0
    odd_lines, first_odd, diagnosis = 0, 0, Diagnosis()
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                report = _parse(line)
                # A killed run may have left half of its last line, which is no cause for a note.
                odd = line.endswith(b"\n") and not line.isspace()
                if report is not None:
                    value: Any = report.get(metric)
                    episodes = max(episodes, report["episodes"]) if is_number(report.get("episodes")) else episodes
                    rows.extend((report["step"], report["seconds"], value if is_number(value) else np.nan, episodes))
                    names.update(report)
                    diagnosis.add(report)
                    odd = metric in report and not is_number(value)
                if odd:
                    odd_lines, first_odd = odd_lines + 1, first_odd or number
    except OSError as error:
        raise OribiError(f"Its {METRICS_FILE} cannot be read: {error.strerror}.") from None
    if odd_lines:
        notes.add(
            f"{path}: {odd_lines:,} line(s) lack a number for step, seconds or {metric} and are passed over, "
            f"such as line {first_odd:,}."
        )
    newest_first = np.frombuffer(rows).reshape(-1, 4)[::-1]
    _, last_of_each_step = np.unique(newest_first[:, 0], return_index=True)
    steps, seconds, values, counts = newest_first[last_of_each_step].T
    return Metrics(steps, seconds, values, names, counts, diagnosis)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        report = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(report, dict) and all(is_number(report.get(key)) and report[key] >= 0 for key in ("step", "seconds")):
        return report
    return None

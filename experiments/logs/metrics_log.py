"""Reports on the disk: metrics.jsonl and TensorBoard events."""

import json
from pathlib import Path

from oribi.experiments.logs.log_file import LogFile
from oribi.experiments.storage.run_folder import METRICS_FILE, replace_end
from oribi.experiments.storage.saving import event_files
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Listener, Report


class MetricsLog(Listener):
    """Writes each report to both logs. Training goes on without TensorBoard's, which catches up when it can."""

    def __init__(self, run: Path, first_step: int) -> None:
        self._lines = LogFile(run / METRICS_FILE)
        self._events = LogFile(event_files.new_path(run), event_files.header(first_step))
        self._last_line = ""
        self._lines.flush()

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._last_line = json.dumps(report) + "\n"
        self._lines.add(self._last_line.encode())
        self._write_events(report)
        self._lines.flush()

    def on_addition(self, report: Report, added: dict[str, float]) -> None:
        line = json.dumps(report) + "\n"
        self._lines.flush()
        replace_end(self._lines.path, self._last_line, line)  # A step has one line.
        self._last_line = line
        self._write_events(added | {"step": report["step"]})

    def on_stop(self, last_report: Report, alone: bool) -> None:
        self._lines.flush_or_warn()
        self._events.flush_or_warn()

    def _write_events(self, report: Report) -> None:
        self._events.add(event_files.encode_report(report))
        self._events.flush_or_warn()

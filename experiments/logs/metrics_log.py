"""Reports on the disk: metrics.jsonl and TensorBoard events."""

import concurrent.futures
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from oribi.experiments.storage.run_folder import METRICS_FILE, append, replace_end
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Listener, Report


class MetricsLog(Listener):
    """It goes on from `first_step`. TensorBoard drops any events that it has after that."""

    def __init__(self, run: Path, first_step: int) -> None:
        self._run = run
        self._last_line = ""
        self._purge_from = first_step + 1 if first_step else 0
        self._events: Any = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="oribi-tensorboard")
        append(run / METRICS_FILE, "")

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._last_line = json.dumps(report) + "\n"
        append(self._run / METRICS_FILE, self._last_line)
        self._thread.submit(self._write_events, dict(report))

    def on_addition(self, report: Report, added: dict[str, float]) -> None:
        line = json.dumps(report) + "\n"
        replace_end(self._run / METRICS_FILE, self._last_line, line)  # A step has one line.
        self._last_line = line
        self._thread.submit(self._write_events, added | {"step": report["step"]})

    def close(self) -> None:
        self._thread.shutdown()
        if self._events:
            with contextlib.suppress(OSError):
                self._events.close()

    def _write_events(self, report: Report) -> None:
        # tensorboardX's SummaryWriter would add a multiprocessing queue, and an event for each scalar.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2, summary_pb2

        if self._events is None:
            (self._run / "tensorboard").mkdir(exist_ok=True)
            self._events = EventsWriter(str(self._run / "tensorboard" / "events"), f".{self._purge_from}")
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._events.write_event(event_pb2.Event(step=self._purge_from, session_log=restart))
        step = report.pop("step")
        values = [summary_pb2.Summary.Value(tag=name, simple_value=value) for name, value in report.items()]
        self._events.write_event(
            event_pb2.Event(wall_time=time.time(), step=step, summary=summary_pb2.Summary(value=values))
        )
        self._events.flush()

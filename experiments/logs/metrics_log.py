"""Reports on the disk: metrics.jsonl and TensorBoard events."""

import concurrent.futures
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from oribi.errors import RunFailed
from oribi.experiments.storage.run_folder import METRICS_FILE, replacing
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Listener, Report


class MetricsLog(Listener):
    """It goes on after the reports in `kept`, and drops any later ones, whose steps will be taken again."""

    def __init__(self, run: Path, kept: list[Report]) -> None:
        self._run, self._path = run, run / METRICS_FILE
        with replacing(self._path) as file:
            file.write("".join(json.dumps(report) + "\n" for report in kept).encode())
        self._purge_from = kept[-1]["step"] + 1 if kept else 0
        self._events: Any = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="oribi-tensorboard")

    def on_report(self, report: Report, hosts: Hosts) -> None:
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(report) + "\n")
        except OSError as error:
            raise RunFailed(f"Cannot write {self._path}: {error.strerror}. Free some space and resume.") from None
        self._thread.submit(self._write_events, dict(report))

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

"""Reports on the disk: metrics.jsonl and TensorBoard events."""

import concurrent.futures
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from oribi.errors import RunFailed
from oribi.experiments.storage.run_folder import replacing


def read_reports(run: Path) -> list[dict[str, Any]]:
    """Every whole line of metrics.jsonl. A killed run may have left half of one."""
    reports = []
    with contextlib.suppress(FileNotFoundError):
        for line in (run / "metrics.jsonl").read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                reports.append(json.loads(line))
    return reports


class MetricsLog:
    def __init__(self, run: Path, kept: list[dict[str, Any]]) -> None:
        """Continues after the reports in `kept`. Any later ones are from steps that will be taken again."""
        self._run, self._path = run, run / "metrics.jsonl"
        with replacing(self._path) as file:
            file.write("".join(json.dumps(report) + "\n" for report in kept).encode())
        self._purge_from = kept[-1]["step"] + 1 if kept else 0
        self._events: Any = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="oribi-tensorboard")

    def write(self, report: dict[str, Any]) -> None:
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

    def _write_events(self, report: dict[str, Any]) -> None:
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

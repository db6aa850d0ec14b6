"""TensorBoard's event files. Each is a series of TFRecords: a length, an event, and a checksum after each of the two.

tensorboardX's own writers keep their file open, which many runs in one process cannot afford.

Keeping a run's logs in line with its checkpoints: never behind one, and cut back to it when the run resumes.

changes.jsonl: what `trainer.set` and `trainer.call_envs` did to a run, a line for each.
"""

import itertools
import json
import logging
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.errors import OribiError
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.encoding import decode_argument, encode_argument
from oribi.experiments.storage.run_folder import (
    CHANGES_FILE,
    EPISODES_FOLDER,
    METRICS_FILE,
    append,
    parse_report,
    read_reports,
    replacing,
)
from oribi.runtime.act import EnvCall

FOLDER = "tensorboard"
_PREFIX = "events.out.tfevents."
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def new_path(run: Path) -> Path:
    """The file for this start of the run. TensorBoard reads files in the order of their names."""
    return run / FOLDER / f"{_PREFIX}{time.time():.6f}"


def header(first_step: int) -> bytes:
    """The start of a file. It makes a TensorBoard that is open drop what it has read beyond `first_step`."""
    restart = _encode(step=first_step + 1 if first_step else 0, session_log={"status": "START"})
    return _encode(file_version="brain.Event:2") + restart


def encode_report(report: dict[str, Any]) -> bytes:
    """One record with all of a report's numbers."""
    values = [{"tag": name, "simple_value": value} for name, value in report.items() if name != "step"]
    return _encode(step=report["step"], summary={"value": values})


def cut_back_events(run: Path, last_step: int) -> None:
    """Drops the events after that step, and any record that a killed run left half written."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    for path in [found for found in (run / FOLDER).glob(f"{_PREFIX}*") if found.is_file()]:
        records, size = path.read_bytes(), 0
        while (start := size + _LENGTH.size + _CHECKSUM.size) <= len(records):
            end = start + _LENGTH.unpack_from(records, size)[0]
            try:
                if end + _CHECKSUM.size > len(records) or Event.FromString(records[start:end]).step > last_step:
                    break
            except DecodeError:
                break
            size = end + _CHECKSUM.size
        if size < len(records):
            with replacing(path) as file:
                file.write(records[:size])


def _encode(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(part + _CHECKSUM.pack(masked_crc32c(part)) for part in (_LENGTH.pack(len(event)), event))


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
    cut_back_events(run, step)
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
    for name in (EPISODES_FOLDER, FOLDER, _EVALUATION_FILE, CHANGES_FILE, METRICS_FILE):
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


def add_settings(run: Path, step: int, settings: dict[str, Any]) -> None:
    """Notes that settings took those values."""
    append(run / CHANGES_FILE, json.dumps({"step": step, "settings": settings}) + "\n")


def add_call(run: Path, step: int, call: EnvCall) -> None:
    """Notes that a method of the envs was called."""
    encoded = {"args": encode_argument(call.args), "kwargs": encode_argument(call.kwargs)}
    stored = {name: argument["value"] for name, argument in encoded.items() if argument}
    append(run / CHANGES_FILE, json.dumps({"step": step, "call": call.name, **stored}) + "\n")


def read_changes(run: Path, last_step: float) -> list[dict[str, Any]]:
    """Those up to that step, oldest first."""
    if not (run / CHANGES_FILE).is_file():
        return []
    with (run / CHANGES_FILE).open("rb") as lines:
        return [change for change in map(parse_report, lines) if change and change["step"] <= last_step]


def changed_settings(changes: list[dict[str, Any]], kind: type[Agent]) -> dict[str, Any]:
    """The latest value of each setting of such an agent that was changed."""
    tables = [change["settings"] for change in changes if isinstance(change.get("settings"), dict)]
    return {name: value for table in tables for name, value in table.items() if name in kind.model_fields}


def calls_to_repeat(changes: list[dict[str, Any]]) -> tuple[list[EnvCall], set[str]]:
    """The stored calls in their order, and the methods whose latest call cannot be repeated from what is stored."""
    calls, unrepeatable = [], set()
    for change in changes:
        if isinstance(name := change.get("call"), str):
            try:
                calls.append(_call_in(change))
                unrepeatable.discard(name)
            except (OribiError, KeyError, TypeError, ValueError):
                unrepeatable.add(name)
    return calls, unrepeatable


def _call_in(change: dict[str, Any]) -> EnvCall:
    if not change["call"].isidentifier() or change["call"].startswith("_"):  # The folder may come from anyone.
        raise ValueError
    args, kwargs = (decode_argument(name, change[name]) for name in ("args", "kwargs"))
    return EnvCall(change["call"], tuple(args), dict(kwargs))

"""TensorBoard's event files. Each is a series of TFRecords: a length, an event, and a checksum after each of the two.

tensorboardX's own writers keep their file open, which many runs in one process cannot afford.
"""

import struct
import time
from pathlib import Path
from typing import Any

from oribi.experiments.storage.run_folder import replacing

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


def cut_back(run: Path, last_step: int) -> None:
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

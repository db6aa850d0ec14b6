"""A run's folder: its settings, and the lock that keeps a second trainer out."""

import contextlib
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from oribi.errors import OribiError, RunFailed
from oribi.experiments.storage.record import FORMAT_VERSION, Record, parse_record

SETTINGS_FILE, METRICS_FILE, EPISODES_FOLDER = "settings.json", "metrics.jsonl", "episodes"
CHANGES_FILE = "changes.jsonl"
PARTIAL = ".partial"
# All that training writes in a run's folder, or in a sweep's, other than through `replacing`.
_LOGS = (METRICS_FILE, CHANGES_FILE, EPISODES_FOLDER, "train.log", ".finished", ".wandb-id", ".lock")
_FOLDERS = ("checkpoints", "replay", "env_states", "tensorboard")
_log = logging.getLogger("oribi")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # It may be a link.
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_links(root: Path, path: Path) -> None:
    """Raises if a symbolic link inside `root` would lead writes to `path` elsewhere. `root` itself may be a link."""
    for place in (path, *path.parents):
        if place != root and place.is_relative_to(root) and place.is_symlink():
            raise OribiError(
                f"{place} is a link, and Oribi writes nothing through a link inside {root}. "
                "Remove it, or put a copy of what it points to in its place."
            )


def prepare_for_writing(folder: Path) -> None:
    """Makes sure that training in a folder, which may come from anyone, changes no file outside it."""
    refuse_links(folder, folder / "wandb")  # Weights & Biases keeps links of its own in there, and replaces them.
    for name in (*_LOGS, *_FOLDERS):
        refuse_links(folder, folder / name)
        # Checkpoints are only ever written under new names, so what lies deeper than this is never opened for writing.
        for path in (folder / name, *(folder / name).glob("*")):
            refuse_links(folder, path)
            if name in _LOGS and path.is_file() and path.stat().st_nlink > 1:  # A hard link shares its bytes.
                with path.open("rb") as shared, replacing(path) as own:
                    shutil.copyfileobj(shared, own)


@contextlib.contextmanager
def locked(folder: Path, owner: str) -> Iterator[None]:
    """Makes the folder, prepares it for writing, and keeps a second trainer or sweep out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        prepare_for_writing(folder)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise OribiError(f"Cannot write to {folder}: {error.strerror}. Choose another out.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OribiError(f"Another {owner} is using {folder}. Stop it, or choose another out.") from None
        except OSError:  # as on Lustre without -o flock. A marker file instead would outlive a killed run.
            _log.warning(f"The file system has no locks, so nothing keeps a second {owner} out of {folder}.")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked process may still have the file open.


def append(path: Path, text: str, header: str = "") -> None:
    """Adds lines to a log, after `header` if the log is new."""
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(text if file.tell() else header + text)
    except OSError as error:
        raise RunFailed(f"Cannot write {path}: {error.strerror}. Free some space and resume.") from None


def replace_end(path: Path, old: str, new: str) -> None:
    """Overwrites the text with which a log ends."""
    try:
        with path.open("r+b") as file:
            file.seek(-len(old.encode()), os.SEEK_END)
            file.write(new.encode())
            file.truncate()
    except OSError as error:
        raise RunFailed(f"Cannot write {path}: {error.strerror}. Free some space and resume.") from None


def parse_report(line: bytes) -> dict[str, Any] | None:
    """The report on a line of metrics.jsonl, or None if the line is cut short or holds anything else."""
    try:
        report = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return report if isinstance(report, dict) and isinstance(report.get("step"), int) else None


def read_reports(run: Path) -> list[dict[str, Any]]:
    """Every report in metrics.jsonl."""
    if not (run / METRICS_FILE).is_file():
        return []
    with (run / METRICS_FILE).open("rb") as lines:
        return [report for report in map(parse_report, lines) if report]


def lies_in_a_run(path: Path) -> bool:
    """Whether the path is a run's folder, or anywhere inside one."""
    for folder in (path, *path.parents):
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            if "format_version" in json.loads((folder / SETTINGS_FILE).read_bytes()):
                return True
    return False


def _check_name(path: Path) -> None:
    """The system and the checkpoint library must both be able to spell it, or the first save would fail."""
    try:
        fits = os.fsencode(path) == str(path).encode()
    except UnicodeError:
        fits = False
    if not fits:
        raise OribiError(f"The folder {str(path)!a} needs a UTF-8 locale. Set PYTHONUTF8=1, or choose an ASCII name.")


class RunFolder:
    """The folder's settings.json."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._settings_file = self.path / SETTINGS_FILE

    def holds_a_run(self) -> bool:
        """Whether it has a record, sound or not."""
        return self._settings_file.is_file()

    def read(self) -> Record:
        """The run's record. Raises if there is none, or it cannot be used."""
        if not self.holds_a_run():
            inside = sorted(found.parent.name for found in self.path.glob("*/settings.json"))
            hint = f"It holds these runs: {', '.join(inside[:5])}." if inside else "Give the out folder of a run."
            cause = "has no settings.json" if self.path.exists() else "does not exist"
            raise OribiError(f"There is no run at {self.path}, which {cause}. {hint}")
        try:
            stored = json.loads(self._settings_file.read_bytes())
            version = stored["format_version"]
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise OribiError(f"{self._settings_file} is damaged or not Oribi's: {error!r}.") from None
        if version not in range(1, FORMAT_VERSION + 1):
            raise OribiError(
                f"{self.path} is in format {version}, and this Oribi reads up to {FORMAT_VERSION}. Upgrade it."
            )
        return parse_record(stored, self._settings_file)

    def stored_run(self) -> Record | None:
        """The settings of the run to resume, or None if a new one may start here."""
        _check_name(self.path)
        if self._settings_file.exists():
            return self.read()
        # Hidden files and a scheduler's logs are no reason to refuse.
        ignored = (".log", ".out", ".err", PARTIAL)
        occupied = self.path.is_file() or any(
            not (found.name.startswith(".") or found.name.endswith(ignored)) for found in self.path.glob("*")
        )
        if occupied and not self._settings_file.exists():  # Another host may just have begun the run.
            raise OribiError(f"{self.path} holds files that are not a run. Choose a new or empty folder for out.")
        return None

    def write(self, record: Record) -> None:
        """Replaces the record."""
        with replacing(self._settings_file) as file:
            file.write(json.dumps(record.to_json(), indent=2).encode() + b"\n")

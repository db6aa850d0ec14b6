"""A run's folder: its settings, and the lock that keeps a second trainer out."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from oribi.errors import OribiError

FORMAT_VERSION = 1
METRICS_FILE = "metrics.jsonl"
PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path, owner: str) -> Iterator[None]:
    """Makes the folder, and keeps a second trainer or sweep out of it."""
    lock = filelock.FileLock(folder / ".lock", thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OribiError(f"Another {owner} is using {folder}. Stop it, or choose another out.") from None
    except OSError as error:
        raise OribiError(f"Cannot write to {folder}: {error.strerror}. Choose another out.") from None
    try:
        yield
    finally:
        lock.release()


def read_reports(run: Path) -> list[dict[str, Any]]:
    """Every whole line of metrics.jsonl. A killed run may have left half of one."""
    reports = []
    with contextlib.suppress(FileNotFoundError):
        for line in (run / METRICS_FILE).read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                reports.append(json.loads(line))
    return reports


class RunFolder:
    """The folder's settings.json."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._settings_file = self.path / "settings.json"

    def read(self) -> dict[str, Any]:
        """The run's record. Raises if there is none, or it cannot be used."""
        if not self._settings_file.is_file():
            inside = sorted(found.parent.name for found in self.path.glob("*/settings.json"))
            hint = f"It holds these runs: {', '.join(inside[:5])}." if inside else "Give the out folder of a run."
            cause = "has no settings.json" if self.path.exists() else "does not exist"
            raise OribiError(f"There is no run at {self.path}, which {cause}. {hint}")
        try:
            stored = json.loads(self._settings_file.read_bytes())
            version = stored["format_version"]
        except (ValueError, LookupError, TypeError) as error:
            raise OribiError(f"{self._settings_file} is damaged or not Oribi's: {error!r}.") from None
        if version != FORMAT_VERSION:
            raise OribiError(f"{self.path} is in format {version}, and this Oribi reads {FORMAT_VERSION}. Upgrade it.")
        return stored

    def stored_run(self) -> dict[str, Any] | None:
        """The settings of the run to resume, or None if a new one may start here."""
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

    def write(self, record: dict[str, Any]) -> None:
        """Replaces the record."""
        with replacing(self._settings_file) as file:
            file.write(json.dumps(record, indent=2).encode() + b"\n")

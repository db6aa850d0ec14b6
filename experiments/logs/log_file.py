"""A log on the disk that is open only while it is written, and loses nothing to a write that fails."""

import logging
import os
from pathlib import Path

from oribi.errors import RunFailed

_log = logging.getLogger("oribi")


class LogFile:
    """Keeps what is added until a flush succeeds. `header` begins the file if it is new."""

    def __init__(self, path: Path, header: bytes = b"") -> None:
        self.path, self._header = path, header
        self._unwritten = bytearray()
        self._sound_size: int | None = None  # the file's size before a write that failed
        self._has_warned = False

    def add(self, data: bytes) -> None:
        """Adds whole entries, for the next flush."""
        self._unwritten += data

    def flush(self) -> None:
        """Appends all that was added, in place of any part of it that an earlier try has left."""
        try:
            self.path.parent.mkdir(exist_ok=True)
            if self._sound_size is not None:
                os.truncate(self.path, self._sound_size)
            with self.path.open("ab") as file:
                self._sound_size = file.tell()
                file.write(self._unwritten if self._sound_size else self._header + self._unwritten)
        except OSError as error:
            raise RunFailed(f"Cannot write {self.path}: {error.strerror}. Free some space and resume.") from None
        self._unwritten, self._sound_size = bytearray(), None

    def flush_or_warn(self) -> None:
        """Flushes anything that is unwritten. A failure is no error, and the first one gets a warning."""
        try:
            if self._unwritten:
                self.flush()
        except RunFailed as error:
            if not self._has_warned:
                _log.warning(f"{error} That log lacks its latest entries.")
            self._has_warned = True

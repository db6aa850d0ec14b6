"""One run of a sweep."""

import dataclasses
import json
from pathlib import Path

_FINISHED = ".finished"  # holds the command, so that a run whose settings were edited is not taken for finished


@dataclasses.dataclass(frozen=True)
class Job:
    """A folder, and the command that trains the run in it."""

    folder: Path
    words: list[str]  # what follows `oribi train`, apart from --out

    def all_words(self) -> list[str]:
        """All that follows `oribi train`."""
        return [*self.words, f"--out={self.folder}"]

    def mark_finished(self) -> None:
        """Notes in the folder that this very command has run to its end."""
        (self.folder / _FINISHED).write_text(json.dumps(self.words))

    def is_finished(self) -> bool:
        """Whether it has been marked so."""
        marker = self.folder / _FINISHED
        return marker.is_file() and marker.read_text() == json.dumps(self.words)

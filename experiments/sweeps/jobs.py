"""One run of a sweep."""

import dataclasses
import json
from pathlib import Path

LOG = "train.log"
TOGETHER = "--together"
_MOST_TOGETHER = 256
_FINISHED = ".finished"  # holds the command, so that a run whose settings were edited is not taken for finished


@dataclasses.dataclass(frozen=True)
class Job:
    """A folder, and the command that trains the run in it."""

    folder: Path
    words: list[str]  # what follows `oribi train`, apart from --out
    kin: str = ""  # Jobs with the same can share one compiled program. Those with none cannot.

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


def append_to_log(job: Job, line: str) -> None:
    """Adds a line to the log in its folder."""
    job.folder.mkdir(parents=True, exist_ok=True)
    with (job.folder / LOG).open("a", encoding="utf-8") as log:
        print(line, file=log)


def bundle(jobs: list[Job]) -> list[list[Job]]:
    """The jobs of each process, in the order of their first ones."""
    by_kin: dict[str | int, list[Job]] = {}
    for number, job in enumerate(jobs):
        by_kin.setdefault(job.kin or number, []).append(job)
    return [
        kin[start : start + _MOST_TOGETHER] for kin in by_kin.values() for start in range(0, len(kin), _MOST_TOGETHER)
    ]

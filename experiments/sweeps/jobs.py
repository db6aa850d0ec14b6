"""The unit of work of sweeps and searches: one run to train, and what its folder says about it."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from oribi.errors import OribiError, RunFailed
from oribi.experiments.settings.flags import as_text
from oribi.experiments.settings.owners import flatten
from oribi.experiments.settings.run import OF_THE_MACHINE
from oribi.experiments.storage.run_folder import (
    METRICS_FILE,
    SETTINGS_FILE,
    RunFolder,
    append,
    prepare_for_writing,
    refuse_links,
    replacing,
)
from oribi.experiments.storage.saving.checkpoints import Checkpoints

LOG = "train.log"
_MOST_TOGETHER = 256
_FINISHED = ".finished"
# These change neither what a run learns nor its metrics, so it may go on with new values for them.
_OPERATIONAL = (
    *("max_restarts", "env_timeout", "host_timeout", "remote_timeout", "wandb_project", "quiet", "profile"),
    *("checkpoint_seconds", "keep_checkpoints", "checkpoint_replay"),
)


class Stage(NamedTuple):
    """The part of a run that a search trains at a time."""

    share: float  # of the run's steps, at which the stage ends
    changes: dict[str, Any]  # given to `trainer.set` at its start


@dataclasses.dataclass(frozen=True)
class Job:
    """A run to train in a folder, to its end or through one stage."""

    folder: Path
    words: list[str]  # the arguments of `oribi train`, apart from --out
    settings: dict[str, str]  # the values of those flags as text, by full name
    stage: Stage | None = None
    bundle_key: str | None = None  # Jobs with equal keys go to one process. None means that the job runs alone.
    varied_floats: tuple[str, ...] = ()  # settings that the agent must read, for a comparison of runs to mean anything

    def all_words(self) -> list[str]:
        """The arguments of `oribi train`, with --out."""
        return [*self.words, f"--out={self.folder}"]

    def mark_finished(self) -> None:
        """Notes in the folder that this job has ended, and with which run."""
        if not (self.folder / METRICS_FILE).is_file():
            raise RunFailed(f"{self.folder} has lost its {METRICS_FILE}. Remove the folder to train the run again.")
        with replacing(self.folder / _FINISHED) as file:
            file.write(f"{self._command()}\n{self._digest_of_the_run()}".encode())

    def is_finished(self) -> bool:
        """Whether this job was marked as finished, and the folder still holds the run that it left."""
        if not all((self.folder / name).is_file() for name in (_FINISHED, SETTINGS_FILE, METRICS_FILE)):
            return False
        command, _, digest = (self.folder / _FINISHED).read_text(errors="replace").partition("\n")
        if command != self._command():
            return False
        if digest:
            return digest == self._digest_of_the_run()
        try:  # Markers of format 1 have the command alone.
            end = round((self.stage.share if self.stage else 1) * RunFolder(self.folder).read().run["steps"])
            return saved_step(self.folder) >= end and not self.edits()
        except OribiError:
            return False

    def edits(self) -> list[str]:
        """A line for each setting that would not take effect in the run that the folder holds already."""
        run = RunFolder(self.folder)
        if not run.holds_a_run():
            return []
        record = run.read()
        tables = {"agent": record.agent, "network": record.network, "run": record.run}
        stored = {"env_kwargs": record.env_kwargs} | flatten(tables, record.agent)
        of_the_machine, operational = (
            flatten({"run": dict.fromkeys(names)}, record.agent) for names in (OF_THE_MACHINE, _OPERATIONAL)
        )
        lines = []
        for name in sorted({*(record.given or ()), *self.settings} - of_the_machine.keys()):
            before, now = as_text(stored[name]) if name in stored else "given", self.settings.get(name)
            if now is None:  # A resumed run keeps the value of a setting that is left out.
                lines.append(f"{name}: {before} there, left out here")
            elif name in stored and name not in operational and not self._may_replace(name, stored[name]):
                lines.append(f"{name}: {before} there, {now} here")
        return lines

    def _may_replace(self, name: str, stored: Any) -> bool:
        """Whether the job's value may follow the stored one. Training itself checks modules and a lowered rate."""
        now = self.settings[name]
        if name in ("steps", "run.steps") and now.isdecimal() and isinstance(stored, int):
            return int(now) >= stored
        is_a_module = isinstance(stored, dict) and ":" in now and not now.startswith("{")
        has_diverged = name == "learning_rate" and Checkpoints(self.folder).has_diverged()
        return now == as_text(stored) or is_a_module or has_diverged

    def _command(self) -> str:
        return json.dumps([json.dumps(self.stage._asdict()), *self.words] if self.stage else self.words)

    def _digest_of_the_run(self) -> str:
        """A digest of the record, to which every start of the run adds, and of its newest checkpoint's step."""
        record = (self.folder / SETTINGS_FILE).read_bytes()
        return hashlib.sha256(record + b"%d" % saved_step(self.folder)).hexdigest()


def saved_step(folder: Path) -> int:
    """The step of a run's newest checkpoint, or -1 if it has none."""
    return max(Checkpoints(folder).steps(), default=-1)


def refuse_edits(jobs: list[Job]) -> None:
    """Raises if a job's folder holds a run that has trained with other settings than the job's."""
    if edited := [(job, lines) for job in jobs if (lines := job.edits())]:
        job, lines = edited[0]
        others = f", and so do {len(edited) - 1:,} more folders" if len(edited) > 1 else ""
        raise OribiError(
            f"{job.folder} holds a run with other settings{others}:\n  " + "\n  ".join(lines) + "\n"
            "Put those settings back. To train with the new ones, choose another out, or remove the run's folder."
        )


def prepare_folders(root: Path, jobs: list[Job]) -> None:
    """Makes sure that the jobs write nothing outside `root`, whose contents may come from anyone."""
    for job in jobs:
        refuse_links(root, job.folder)
        prepare_for_writing(job.folder)


def append_to_log(job: Job, line: str) -> None:
    """Adds a line to the log in the job's folder."""
    job.folder.mkdir(parents=True, exist_ok=True)
    append(job.folder / LOG, f"{line}\n")


def bundle(jobs: list[Job]) -> list[list[Job]]:
    """The jobs of each process, in the order of their first ones."""
    by_key: dict[str | int, list[Job]] = {}
    for number, job in enumerate(jobs):
        by_key.setdefault(job.bundle_key or number, []).append(job)
    return [
        own[start : start + _MOST_TOGETHER] for own in by_key.values() for start in range(0, len(own), _MOST_TOGETHER)
    ]

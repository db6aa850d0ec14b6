"""The unit of work of sweeps and searches: one run to train, and what its folder says about it.

Sharing a machine's cores and GPUs among runs.

Runs side by side, each in a process with its own share of the cores and GPUs.
"""

import collections
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax

from oribi.errors import OribiError, RunFailed
from oribi.experiments.config import OF_THE_MACHINE, flatten
from oribi.experiments.flags import as_text
from oribi.experiments.signals import EXIT_FAILED, EXIT_REFUSED, StopSignals, stop_for
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import (
    METRICS_FILE,
    SETTINGS_FILE,
    RunFolder,
    append,
    prepare_for_writing,
    read_reports,
    refuse_links,
    replacing,
)
from oribi.experiments.terminal import say
from oribi.runtime.machine import allowed_cores, find_gpus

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


_MEMORY_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses both names at once.
_SHARED_MEMORY = 0.9  # of a GPU, for all runs on it


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one run at a time may use."""

    cores: list[int]
    gpus: list[str]
    runs_per_gpu: int

    def environment(self) -> dict[str, str]:
        """The environment variables of a process that is held to these GPUs, and to its share of their memory."""
        variables = dict(os.environ)
        variables.pop("SLURM_STEP_NUM_TASKS", None)  # The runs would wait for SLURM's other tasks, as for hosts.
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.runs_per_gpu > 1:
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            if not any(map(variables.get, _MEMORY_FRACTIONS)):  # Each run plans its replay and batches by this limit.
                variables[_MEMORY_FRACTIONS[0]] = f"{_SHARED_MEMORY / self.runs_per_gpu:.4f}"
        return variables


def share_out(cores: list[int], gpus: list[str], count: int) -> list[Slot]:
    """Each slot gets some of the cores and GPUs to itself or, where there are too few, one of them in turn.

    All get as many GPUs, even if that leaves some idle, so that runs can be compared by their seconds.
    """

    def share(items: list[Any], slot: int) -> list[Any]:
        start, stop = len(items) * slot // count, len(items) * (slot + 1) // count
        return items[start : max(stop, start + 1)]

    gpus = gpus[: len(gpus) - len(gpus) % count] or gpus
    runs_per_gpu = math.ceil(count / len(gpus)) if gpus else 1
    return [Slot(share(cores, slot), share(gpus, slot), runs_per_gpu) for slot in range(count)]


@contextlib.contextmanager
def leaving_gpus_alone() -> Iterator[None]:
    """A block in which JAX, if a user's module or env starts it, takes no GPU memory from the runs.

    The setting is not an environment variable, so the processes that train do not inherit it.
    """
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        jax.config.update("jax_platforms", platforms)


_WORKER = "oribi.experiments.cli.worker"
_POLL_SECONDS = 0.05


def run_all(jobs: list[Job], at_a_time: int | None) -> None:
    """Trains the jobs that are not finished in worker processes. Raises if any fails."""
    waiting = collections.deque(bundle([job for job in jobs if not job.is_finished()]))
    if not waiting:
        return
    cores, gpus = sorted(allowed_cores()), find_gpus()
    free = share_out(cores, gpus, min(len(waiting), at_a_time or len(gpus or cores)))
    done, failed = len(jobs) - sum(map(len, waiting)), 0
    say(f"{len(jobs)} runs, {done} of them finished. {len(free)} at a time on {len(cores)} cores and {len(gpus)} GPUs.")
    say(f"Each run writes to {LOG} in its folder. Ctrl-C saves them, and the same command goes on.")
    running: dict[subprocess.Popen[bytes], tuple[list[Job], Slot]] = {}
    with StopSignals() as signals, signals.deferred():
        try:
            while (waiting or running) and not signals.received:
                if waiting and free:
                    together, slot = waiting.popleft(), free.pop()
                    running[_start_with_a_log(together, slot)] = together, slot
                    continue
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    together, slot = running.pop(process)
                    process.communicate()
                    free.append(slot)
                    for job in together:
                        done, failed = done + 1, failed + (not job.is_finished())
                        say(f"[{done}/{len(jobs)}] {_outcome(job, process.returncode)}")
        finally:
            if running:
                say(f"Saving {len(running)} run(s).")
            _stop(list(running))
    if signals.received:
        raise stop_for(signals.received)
    if failed:
        raise RunFailed(f"{failed} of {len(jobs)} runs failed. The same command tries them again.")


def run_one(job: Job) -> int:
    """Trains a job in a worker that has this process's cores, GPUs and output. Returns the worker's exit code."""
    with StopSignals() as signals, signals.deferred():
        process = _start([job], Slot(sorted(allowed_cores()), [], 1), log=None)
        try:
            while process.poll() is None and not signals.received:
                time.sleep(_POLL_SECONDS)
        finally:
            _stop([process])
    if signals.received:
        raise stop_for(signals.received)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode  # as a shell reports a signal


def _start_with_a_log(together: list[Job], slot: Slot) -> subprocess.Popen[bytes]:
    first, *others = together
    try:
        first.folder.mkdir(parents=True, exist_ok=True)
        for other in others:
            append_to_log(other, f"It trains in one process with others, which writes to {first.folder / LOG}.")
        with (first.folder / LOG).open("ab") as log:
            return _start(together, slot, log)
    except OSError as error:
        raise RunFailed(f"Cannot start the run in {first.folder}: {error.strerror}.") from None


def _start(together: list[Job], slot: Slot, log: IO[bytes] | None) -> subprocess.Popen[bytes]:
    arguments = together[0].all_words() if len(together) == 1 else []
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", _WORKER, ",".join(map(str, slot.cores)), *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=slot.environment(),
        start_new_session=True,  # The terminal's Ctrl-C would otherwise come on top of our request to stop.
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # A worker that has died is reported by its exit code.
        process.stdin.write(pickle.dumps(together))
    return process


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        assert process.stdin
        process.stdin.close()
    for process in processes:
        process.wait()


def _outcome(job: Job, code: int) -> str:
    if job.is_finished():
        last = (read_reports(job.folder) or [{}])[-1]
        scores = [f", {name} {last[name]:,.2f}" for name in ("episode_return", "evaluation_return") if name in last]
        return f"{job.folder}: {last.get('seconds', 0):,.0f} s{''.join(scores)}"
    log = (job.folder / LOG).read_text(errors="replace").strip()
    if code in (0, EXIT_REFUSED):  # With 0, others that it was trained with may have finished.
        cause = log.rpartition("oribi: ")[2]
    elif code == EXIT_FAILED:
        cause = log.rpartition("\n")[2]
    else:
        cause = f"It was stopped, with exit code {code}."
    return f"FAILED, see {job.folder / LOG}: {cause.strip()}"

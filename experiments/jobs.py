"""Jobs, which are the unit of work of sweeps and searches, and the worker processes that train them.

A `Job` is plain data: a run's settings, its folder, and how far to train it. `run_all` gives each worker a slot of the
machine's cores and GPUs, and sends it jobs as JSON. The worker, cli/worker.py, calls `train_job` or `train_bundle`.
A job that has ended leaves a marker in its folder, so the same command can skip it.
"""

import collections
import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import os
import subprocess
import sys
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import IO, Any

import jax

from oribi.errors import OribiError, RunFailed, first_line
from oribi.experiments.config import OF_THE_ENV, OF_THE_MACHINE, Config, flatten, program_key
from oribi.experiments.flags import Schema, Values, as_flag, as_text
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
from oribi.experiments.trainer import ConfigTrainer, train_together
from oribi.runtime.component import blaming
from oribi.runtime.machine import allowed_cores, find_gpus

LOG = "train.log"
_MARKER = ".finished"
_WORKER = "oribi.experiments.cli.worker"
_MAX_BUNDLE = 256
_POLL_SECONDS = 0.05
_MEMORY_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses both names at once.
_GPU_MEMORY_TO_SHARE = 0.9  # the fraction of a GPU's memory that all runs on it get together
# Run settings that change neither what a run learns nor its metrics, so a run may go on with new values for them.
_OPERATIONAL = (
    *("max_restarts", "env_timeout", "host_timeout", "remote_timeout", "wandb_project", "quiet", "profile"),
    *("checkpoint_seconds", "keep_checkpoints", "checkpoint_replay"),
)
_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Job:
    """A run to train in a folder, to its end or through one stage of a search."""

    agent: str  # a short name, or module:Class
    env: str
    settings: Values  # the given ones, as JSON data
    out: Path
    until: float | None = None  # the fraction of the run's steps at which a stage ends. None outside a search.
    changes: Values = dataclasses.field(default_factory=dict)  # for `trainer.set`, at the start of a stage
    varied_floats: tuple[str, ...] = ()  # settings that the agent must read, for a comparison of runs to mean anything
    jittable: bool = False  # whether the run trains in a compiled loop, which other runs may share

    def config(self) -> Config:
        """The job's settings, validated."""
        config = Schema.for_agent(self.agent).build_config(self.settings)
        return config._replace(run=config.run.replace(out=self.out))

    def argv(self) -> list[str]:
        """The arguments with which `oribi train` would train the whole run. They are for display, and --out is last."""
        flags = [as_flag(name, value) for name, value in self.settings.items()]
        return [self.agent, f"--env={self.env}", *flags, f"--out={self.out}"]

    def log(self, line: str) -> None:
        """Adds a line to the log in the job's folder."""
        self.out.mkdir(parents=True, exist_ok=True)
        append(self.out / LOG, f"{line}\n")

    def mark_finished(self) -> None:
        """Writes the marker, which says which job has ended and which run it has left."""
        if not (self.out / METRICS_FILE).is_file():
            raise RunFailed(f"{self.out} has lost its {METRICS_FILE}. Remove the folder to train the run again.")
        with replacing(self.out / _MARKER) as file:
            file.write(f"{self._identity()}\n{self._run_digest()}".encode())

    def is_finished(self) -> bool:
        """Whether this job was marked as finished, and the folder still holds the run that it left."""
        if not all((self.out / name).is_file() for name in (_MARKER, SETTINGS_FILE, METRICS_FILE)):
            return False
        identity, _, digest = (self.out / _MARKER).read_text(errors="replace").partition("\n")
        if identity != self._identity():
            return False
        if digest:
            return digest == self._run_digest()
        try:  # Markers of format 1 have no digest.
            last_step = round((self.until or 1) * RunFolder(self.out).read().run["steps"])
            return saved_step(self.out) >= last_step and not self.edits()
        except OribiError:
            return False

    def edits(self) -> list[str]:
        """A line for each of the job's settings that would not take effect in the run that its folder holds."""
        folder = RunFolder(self.out)
        if not folder.holds_a_run():
            return []
        record = folder.read()
        by_owner = {"agent": record.agent, "network": record.network, "run": record.run}
        stored = {"env_kwargs": record.env_kwargs} | flatten(by_owner, record.agent)
        of_the_machine = flatten({"run": dict.fromkeys(OF_THE_MACHINE)}, record.agent)
        operational = flatten({"run": dict.fromkeys(_OPERATIONAL)}, record.agent)
        lines = []
        for name in sorted({*(record.given or ()), *self.settings} - of_the_machine.keys()):
            before = as_text(stored[name]) if name in stored else "given"
            if name not in self.settings:  # A resumed run keeps the value of a setting that is left out.
                lines.append(f"{name}: {before} there, left out here")
            elif name in stored and name not in operational and not self._may_replace(name, stored[name]):
                lines.append(f"{name}: {before} there, {as_text(self.settings[name])} here")
        return lines

    def _may_replace(self, name: str, stored: Any) -> bool:
        """Whether the job's value may follow the stored one. Training itself checks modules and a lowered rate."""
        value = self.settings[name]
        if name in ("steps", "run.steps") and isinstance(value, int) and isinstance(stored, int):
            return value >= stored
        is_a_module = isinstance(stored, dict) and isinstance(value, str) and ":" in value
        has_diverged = name == "learning_rate" and Checkpoints(self.out).has_diverged()
        return as_text(value) == as_text(stored) or is_a_module or has_diverged

    def _identity(self) -> str:
        """The marker's first line, which is part of the stored format. It is compared, and never parsed."""
        stage = [json.dumps({"share": self.until, "changes": self.changes})] if self.until else []
        return json.dumps([*stage, *self.argv()[:-1]])

    def _run_digest(self) -> str:
        """A digest of the record, to which every start of the run adds, and of the newest checkpoint's step."""
        record = (self.out / SETTINGS_FILE).read_bytes()
        return hashlib.sha256(record + b"%d" % saved_step(self.out)).hexdigest()


def to_json(jobs: list[Job]) -> str:
    """The jobs as one line of JSON."""
    return json.dumps([vars(job) | {"out": str(job.out)} for job in jobs])


def from_json(text: str) -> list[Job]:
    """The jobs that `to_json` wrote."""
    listed = json.loads(text)
    return [Job(**job | {"out": Path(job["out"]), "varied_floats": tuple(job["varied_floats"])}) for job in listed]


def saved_step(folder: Path) -> int:
    """The step of a run's newest checkpoint, or -1 if it has none."""
    return max(Checkpoints(folder).steps(), default=-1)


def refuse_edits(jobs: list[Job]) -> None:
    """Raises if a job's folder holds a run that has trained with other settings than the job's."""
    if edited := [(job, lines) for job in jobs if (lines := job.edits())]:
        job, lines = edited[0]
        others = f", and so do {len(edited) - 1:,} more folders" if len(edited) > 1 else ""
        raise OribiError(
            f"{job.out} holds a run with other settings{others}:\n  " + "\n  ".join(lines) + "\n"
            "Put those settings back. To train with the new ones, choose another out, or remove the run's folder."
        )


def prepare_folders(root: Path, jobs: list[Job]) -> None:
    """Makes sure that the jobs write nothing outside `root`, whose contents may come from anyone."""
    for job in jobs:
        refuse_links(root, job.out)
        prepare_for_writing(job.out)


# In a worker


def train_bundle(jobs: list[Job]) -> None:
    """Trains jobs that share a program together, or else one by one. Each that fails gets the reason in its log."""
    try:
        failures = [failure for _, failure in train_together([job.config() for job in jobs], jobs[0].env)]
    except Exception as error:  # One run, or the size of the whole, must not cost the others.
        _log.warning(f"{_reason(error)} The runs are tried one by one.")
        failures = []
    for number, job in enumerate(jobs):
        try:
            if not failures:
                train_job(job)
            elif failures[number]:
                raise OribiError(failures[number])
            else:
                job.mark_finished()
        except Exception as error:
            job.log(f"oribi: {_reason(error)}")


def train_job(job: Job) -> None:
    """Trains one job in this process, and marks it as finished."""
    refuse_edits([job])
    with ConfigTrainer(job.config(), job.env) as trainer:
        floats = trainer.experiment.loop.scheduler.floats
        if not trainer.steps and (unread := sorted(filter(floats.is_unread, job.varied_floats))):
            raise OribiError(f"{unread[0]} is varied, but nothing in this run reads it. Remove it from [vary].")
        last_step = round((job.until or 1) * trainer.experiment.config.run.steps)
        if trainer.steps < last_step:  # The run may have been stopped just as it got there.
            if job.changes:
                trainer.set(**job.changes)
            for report in trainer:
                if report["step"] >= last_step:
                    break
    job.mark_finished()


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, OribiError) else f"{type(error).__name__}: {first_line(error)}."


# In the parent process


def run_all(jobs: list[Job], at_a_time: int | None) -> None:
    """Trains the jobs that are not finished in worker processes. Raises if any fails."""
    waiting = collections.deque(bundle([job for job in jobs if not job.is_finished()]))
    if not waiting:
        return
    cores, gpus = sorted(allowed_cores()), find_gpus()
    free = share_out(cores, gpus, min(len(waiting), at_a_time or len(gpus or cores)))
    done, failed = len(jobs) - sum(map(len, waiting)), 0
    begun = sum(RunFolder(job.out).holds_a_run() for bundled in waiting for job in bundled)
    counts = f"{len(jobs)} runs, {done} of them finished" + (f" and {begun} begun" if begun else "")
    say(f"{counts}. {len(free)} at a time on {len(cores)} cores and {len(gpus)} GPUs.")
    say(f"Each run writes to {LOG} in its folder. Ctrl-C saves them, and the same command goes on.")
    running: dict[subprocess.Popen[bytes], tuple[list[Job], Slot]] = {}
    with StopSignals() as signals, signals.deferred():
        try:
            while (waiting or running) and not signals.received:
                if waiting and free:
                    bundled, slot = waiting.popleft(), free.pop()
                    running[_start_with_a_log(bundled, slot)] = bundled, slot
                    continue
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    bundled, slot = running.pop(process)
                    process.communicate()
                    free.append(slot)
                    for job in bundled:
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


def bundle(jobs: list[Job]) -> list[list[Job]]:
    """The jobs of each worker, in the order of their first ones. Jobs with equal program keys go to one worker.

    The keys here are those of the given settings. The worker splits its jobs again once they are resolved.
    """
    by_key: dict[Hashable, list[Job]] = {}
    for number, job in enumerate(jobs):
        key: Hashable = number
        if job.jittable and job.until is None:  # A stage runs alone, so that it ends at the same step every time.
            config = job.config()
            with blaming(config.agent):
                key = program_key(config, [job.env, *(getattr(config.run, name) for name in OF_THE_ENV)])
        by_key.setdefault(key, []).append(job)
    return [own[start : start + _MAX_BUNDLE] for own in by_key.values() for start in range(0, len(own), _MAX_BUNDLE)]


@dataclasses.dataclass(frozen=True)
class Slot:
    """The share of the machine's cores and GPUs that one worker may use."""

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
                variables[_MEMORY_FRACTIONS[0]] = f"{_GPU_MEMORY_TO_SHARE / self.runs_per_gpu:.4f}"
        return variables


def share_out(cores: list[int], gpus: list[str], count: int) -> list[Slot]:
    """Divides the cores and GPUs into `count` slots. Where there are too few, slots share them in turn.

    All slots get equally many GPUs, even if that leaves some idle, so that runs can be compared by their seconds.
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


def _start_with_a_log(bundled: list[Job], slot: Slot) -> subprocess.Popen[bytes]:
    first, *others = bundled
    try:
        first.out.mkdir(parents=True, exist_ok=True)
        for other in others:
            other.log(f"It trains in one process with others, which writes to {first.out / LOG}.")
        with (first.out / LOG).open("ab") as log:
            return _start(bundled, slot, log)
    except OSError as error:
        raise RunFailed(f"Cannot start the run in {first.out}: {error.strerror}.") from None


def _start(bundled: list[Job], slot: Slot, log: IO[bytes] | None) -> subprocess.Popen[bytes]:
    arguments = bundled[0].argv() if len(bundled) == 1 else []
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
        process.stdin.write(to_json(bundled).encode() + b"\n")
    return process


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Closes the workers' standard input, which has them save and stop, and waits for them."""
    for process in processes:
        assert process.stdin
        process.stdin.close()
    for process in processes:
        process.wait()


def _outcome(job: Job, code: int) -> str:
    """A line on how a job went, whose worker has ended with that exit code."""
    if job.is_finished():
        last = (read_reports(job.out) or [{}])[-1]
        returns = [f", {name} {last[name]:,.2f}" for name in ("episode_return", "evaluation_return") if name in last]
        return f"{job.out}: {last.get('seconds', 0):,.0f} s{''.join(returns)}"
    log = (job.out / LOG).read_text(errors="replace").strip()
    if code in (0, EXIT_REFUSED):  # With 0, others that it was trained with may have finished.
        cause = log.rpartition("oribi: ")[2]
    elif code == EXIT_FAILED:
        cause = log.rpartition("\n")[2]
    else:
        cause = f"It was stopped, with exit code {code}."
    return f"FAILED, see {job.out / LOG}: {cause.strip()}"

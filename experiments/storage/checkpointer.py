"""The listener that saves a run in the background.

Bringing a run's components back to their last whole checkpoint.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import logging
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError, RunFailed, first_line
from oribi.experiments.config import RunSettings
from oribi.experiments.storage import logs as history
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints, HostFiles, name_arrays, needed_kinds
from oribi.runtime.component import ENV_STATES, REPLAY, HostArrays
from oribi.runtime.hosts import Hosts
from oribi.runtime.loop import Components, Listener, Report
from oribi.runtime.machine import available_memory
from oribi.types import Tree

_MOST_COPIED_BYTES = 2**30
_log = logging.getLogger("oribi")
# The latest writes of all runs in this process. A third waits, so that many runs need few threads and open files.
_latest_writes: collections.deque[concurrent.futures.Future[None]] = collections.deque(maxlen=2)


class Checkpointer(Listener):
    """Saves every `checkpoint_seconds`, after each evaluation, and when training ends.

    Each host writes its own files, and rank 0 the checkpoint. None waits for another. `saved_step` is the step that the
    run resumed from.
    """

    def __init__(
        self,
        run: Path,
        components: Components,
        hosts: Hosts,
        settings: RunSettings,
        saved_step: int | None,
        say: Callable[[str], None],
    ) -> None:
        self._run, self._components, self._settings, self._say = run, components, settings, say
        self._hosts, self._alone = hosts, False
        self._checkpoints, self._host_files = Checkpoints(run), HostFiles(run, hosts)
        self._writing: concurrent.futures.Future[None] | None = None
        self._saved_step, self._saved_at = saved_step, time.monotonic()

    def wants_report(self) -> bool:
        idle = self._writing is None or self._writing.done()
        return idle and time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds

    def on_report(self, report: Report, hosts: Hosts) -> None:
        is_last = hosts.count < self._hosts.count  # Such a report comes just before `on_stop`.
        if not is_last and hosts.sum(self.wants_report() or "evaluation_return" in report):
            self._save(report)

    def on_save(self, last_report: Report) -> None:
        self._save(last_report)
        self._wait()

    def on_stop(self, last_report: Report, alone: bool) -> None:
        self._alone = alone
        if alone and not self._hosts.leads:
            self._saved_step = None  # Rank 0 may never have written what this host counts as saved.
        self.on_save(last_report)
        self._say(f"Saved step {self._saved_step:,} in {self._settings.out}.")

    def close(self) -> None:
        if self._writing:
            concurrent.futures.wait([self._writing])

    def _save(self, report: Report) -> None:
        """Copies the state and starts writing it. If the previous write failed, that is logged."""
        try:
            self._wait()
        except RunFailed as error:
            _log.warning(f"{error} Training goes on.")
        step = self._components.progress.steps
        if step == self._saved_step:
            return
        scores = report if report.get("step") == step else {}
        numbers: dict[str, Any] = {
            "score": scores.get("evaluation_return", scores.get("episode_return")),
            "score_is_evaluation": "evaluation_return" in scores,
        }
        arrays: dict[str, np.ndarray] = {}
        fetches: dict[str, HostArrays] = {}
        for state in (component.get_state() for component in self._components):
            numbers |= state.numbers
            arrays |= name_arrays(state.arrays)
            kinds = {ENV_STATES: state.env_states, REPLAY: state.replay if self._settings.checkpoint_replay else None}
            fetches |= {kind: fetch for kind, fetch in kinds.items() if fetch}
        checkpoint = Checkpoint(numbers | {"hosts": self._hosts.count, "host_files": list(fetches)}, arrays)
        # A lost host may block this one's devices for ever, so nothing more is fetched from them.
        files = {} if self._alone else {kind: fetch() for kind, fetch in fetches.items()}
        # A copy of a large replay would double the run's memory, so training pauses while the live one is written.
        size = sum(x.nbytes for file in files.values() for x in file.values())
        is_large = size >= min(_MOST_COPIED_BYTES, available_memory() / 2)
        if not is_large:
            files = {kind: {name: x.copy() for name, x in file.items()} for kind, file in files.items()}
        self._writing = _in_the_background(functools.partial(self._write, checkpoint, files, is_large))
        self._saved_step, self._saved_at = step, time.monotonic()
        if is_large:
            concurrent.futures.wait([self._writing])

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing and (error := writing.exception()):
            self._saved_step = None
            cause = first_line(error)
            raise RunFailed(f"Saving to {self._run} FAILED: {cause}. Earlier checkpoints are unharmed.") from error

    def _write(self, checkpoint: Checkpoint, files: dict[str, dict[str, np.ndarray]], is_large: bool) -> None:
        """The checkpoint comes last, so that it is whole when it appears.

        The weights must not be lost to the other files, though. They are saved even if those fail, and they come first
        if those take long.
        """
        if is_large:
            self._add(checkpoint)
        try:
            history.sync(self._run)
            for kind, arrays in files.items():
                self._host_files.write(kind, checkpoint.progress["step"], arrays)
        finally:
            self._add(checkpoint)
            try:
                self._checkpoints.prune(self._settings.keep_checkpoints, self._host_files)
            except OSError as error:
                _log.warning(f"Older checkpoints in {self._run} could not be removed: {first_line(error)}.")

    def _add(self, checkpoint: Checkpoint) -> None:
        if self._hosts.leads:
            self._checkpoints.add(checkpoint)
        elif self._alone:  # Rank 0 may be the one that is lost.
            _in_another_process(functools.partial(self._checkpoints.add, checkpoint, self._hosts.rank))


def _in_the_background(write: Callable[[], None]) -> concurrent.futures.Future[None]:
    """Starts the write in a thread that ends with it."""
    if len(_latest_writes) == _latest_writes.maxlen:
        concurrent.futures.wait([_latest_writes[0]])
    thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="oribi-checkpointer")
    _latest_writes.append(writing := thread.submit(write))
    thread.shutdown(wait=False)
    return writing


def _in_another_process(write: Callable[[], None]) -> None:
    """On several hosts, orbax talks to rank 0 even to write alone, and would wait for ever on one that is frozen."""
    command = [sys.executable, "-P", "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        command, input=pickle.dumps(write), env=variables, capture_output=True, start_new_session=True
    )
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])


_LEAST_SECONDS_TO_REPEAT = 60.0  # So much training may always be repeated, to keep a run exact.


@dataclasses.dataclass(frozen=True)
class _Stored:
    """A checkpoint as a `StoredState`."""

    run: Path
    checkpoint: Checkpoint
    host_files: HostFiles | None

    @property
    def numbers(self) -> dict[str, Any]:
        return self.checkpoint.progress

    def read_arrays(self, shapes: dict[str, Tree]) -> dict[str, Tree]:
        return self.checkpoint.fill(shapes, f"The run at {self.run}")

    def read_host_arrays(self, kind: str, into: dict[str, np.ndarray]) -> bool:
        return self.host_files is not None and self.host_files.read(kind, self.checkpoint.progress, into)


def resume(run: Path, components: Components, hosts: Hosts, settings: RunSettings) -> bool:
    """Gives each component its stored state, and brings the logs in line. All hosts call this together.

    Returns false if the run starts from its beginning.
    """
    checkpoints, host_files = Checkpoints(run), HostFiles(run, hosts)
    checkpoint = checkpoints.read_latest()
    step = _agreed_step(run, checkpoint, hosts)
    if step > settings.steps:
        raise OribiError(f"{run} is at step {step:,} already. Raise steps to extend it.")
    is_finished = step == settings.steps  # It then needs no host files.
    try:
        if checkpoint and not is_finished:
            checkpoint = _latest_exact(run, checkpoint, hosts, settings)
        step = _agreed_step(run, checkpoint, hosts)
        if checkpoint:
            for component in components:
                component.set_state(_Stored(run, checkpoint, None if is_finished else host_files))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise OribiError(f"The progress.json of step {step:,} in {run} is damaged: {error!r}.") from error
    if hosts.leads:
        checkpoints.set_aside_after(step)  # This comes first, so that after a kill no log is behind a checkpoint.
        if checkpoint:
            history.cut_back(run, step)
        else:
            history.set_aside(run, settings.steps)
        host_files.remove_after(step)
    hosts.sum(0)  # No host may write before that is done.
    return checkpoint is not None


def _agreed_step(run: Path, checkpoint: Checkpoint | None, hosts: Hosts) -> int:
    step = checkpoint.progress["step"] if checkpoint else -1
    if len(set(hosts.gather(step=step)["step"])) > 1:
        raise OribiError(f"The hosts see different checkpoints in {run}. Put out on a shared file system.")
    return step


def _latest_exact(run: Path, newest: Checkpoint, hosts: Hosts, settings: RunSettings) -> Checkpoint | None:
    """The latest checkpoint from which no host lacks a file to resume exactly, or None for the run's beginning.

    A run goes back to a checkpoint that has env states, or by as much as a kill could cost it. Otherwise it is refused.
    """
    checkpoints, host_files = Checkpoints(run), HostFiles(run, hosts)
    kinds = [ENV_STATES, REPLAY] if settings.checkpoint_replay else [ENV_STATES]

    def is_whole(checkpoint: Checkpoint, kinds: list[str]) -> bool:
        return not hosts.sum(host_files.find_fault(checkpoint.progress, kinds) is not None)

    if is_whole(newest, kinds):
        return newest
    step, chosen = newest.progress["step"], None
    for earlier in (found for found in checkpoints.steps() if found < step):
        try:
            checkpoint = checkpoints.read(earlier)
        except OribiError:
            continue
        if is_whole(checkpoint, kinds):
            chosen = checkpoint
            break
    fault = host_files.find_fault(newest.progress, kinds) or "another host's file is missing or damaged"
    fault = f"The checkpoint of step {step:,} in {run} cannot resume exactly, because {fault}."
    start = chosen.progress if chosen else {"step": 0, "seconds": 0}
    affordable = max(3 * settings.checkpoint_seconds, _LEAST_SECONDS_TO_REPEAT)
    if ENV_STATES in needed_kinds(start) or newest.progress["seconds"] - start["seconds"] <= affordable:
        _log.warning(f"{fault} The run takes its steps again from step {start['step']:,}.")
        return chosen
    remedy = (
        "set checkpoint_replay=False to go on with an empty replay"
        if "host_files" in newest.progress and is_whole(newest, [ENV_STATES])
        else f"start a new run from its weights, with init_from={str(run)!r} and another out"
    )
    raise OribiError(f"{fault} Restore that file, or {remedy}.")

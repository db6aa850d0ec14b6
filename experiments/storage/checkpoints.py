"""Checkpoints: saving the state of a run in the background, and resuming from it.

A checkpoint is a folder, named by its step, that appears whole or not at all. It holds the arrays, written by orbax,
and a progress.json with the counters and a checksum. `Checkpoints` reads, adds and prunes these folders, `Checkpointer`
saves during training, and `resume` restores a run. Replay and env states are saved beside them, in host_files.py.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import logging
import os
import pickle
import re
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oribi.errors import OribiError, RunFailed, first_line
from oribi.experiments.config import RunSettings
from oribi.experiments.storage.host_files import HostFiles, is_format_1, listed_kinds
from oribi.experiments.storage.record import upgrade_progress
from oribi.experiments.storage.run_folder import CHECKPOINTS_FOLDER, PARTIAL, cut_back_logs, set_logs_aside, sync_logs
from oribi.runtime.component import ENV_STATES, REPLAY, HostArrays
from oribi.runtime.hosts import Hosts
from oribi.runtime.loop import TrainingLoop
from oribi.runtime.machine import available_memory
from oribi.runtime.reporter import Listener, Report
from oribi.types import Tree

_MOST_TRIES = 20  # at reading a live run, whose checkpoints may be removed meanwhile
_MOST_COPIED_BYTES = 2**30  # Larger host files are written from the live arrays, while training pauses.
_REPEATABLE_SECONDS = 60.0  # This much training may always be repeated, to keep a run exact.
# The latest writes of all runs in this process. A third waits, so that many runs need few threads and open files.
_latest_writes: collections.deque[concurrent.futures.Future[None]] = collections.deque(maxlen=2)
_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One checkpoint in memory: the contents of its progress.json, and its arrays by their path in the state."""

    progress: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def fill(self, shapes: Tree, whose: str) -> Tree:
        """The stored arrays in the structure of `shapes`. Raises if they do not fit, which orbax does not check.

        `whose` names the checkpoint at the start of the error message.
        """

        def stored(path: Any, wanted: Any) -> np.ndarray:
            name = _array_name(path)
            found = self.arrays.get(name) if wanted.size else np.zeros(wanted.shape)
            if found is None or found.shape != wanted.shape:
                what = "nothing" if found is None else found.shape
                raise OribiError(f"{whose} does not fit this network: {name} needs {wanted.shape}, and it has {what}.")
            return found.astype(wanted.dtype)

        filled = jax.tree.map_with_path(stored, shapes)
        used = name_arrays(filled)
        asked_for = [name for name in self.arrays if name.partition(":")[0] in shapes]
        if extra := [name for name in asked_for if name not in used]:
            raise OribiError(f"{whose} does not fit this network, which has no place for its {extra[0]}.")
        return filled


def name_arrays(tree: Tree) -> dict[str, np.ndarray]:
    """A tree's arrays by their path. Empty ones are left out, because orbax cannot store them."""
    return {_array_name(path): array for path, array in jax.tree.leaves_with_path(tree) if array.size}


def _array_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "|")


class Checkpoints:
    """The folder of one run's checkpoints. It may be read while the run is writing to it."""

    def __init__(self, run: Path) -> None:
        self._folder = run / CHECKPOINTS_FOLDER

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        return sorted((int(found.name) for found in self._folder.glob("*") if found.name.isdecimal()), reverse=True)

    def steps_by_score(self) -> list[int]:
        """The steps by their return, best first. Any evaluation ranks above training, and a newer step wins a tie."""

        def rank(step: int) -> tuple[bool, bool, float]:
            progress = self._readable_progress(step)
            scored = isinstance(progress.get("score"), int | float)
            return scored, scored and bool(progress.get("score_is_evaluation")), progress["score"] if scored else 0

        return sorted(self.steps(), key=rank, reverse=True)

    def has_diverged(self) -> bool:
        """Whether the newest checkpoint was saved after an update that was not finite."""
        return any(self._readable_progress(step).get("diverged") for step in self.steps()[:1])

    def read(self, step: int) -> Checkpoint:
        """The checkpoint of that step. Raises if it is damaged."""
        try:
            progress = upgrade_progress(self._read_progress(step))
            arrays = _restore_arrays(self._folder / str(step) / "state")
            if _checksum(arrays) != progress["checksum"]:
                raise ValueError("its checksum does not match")
        except Exception as error:
            raise OribiError(f"The checkpoint {self._folder / str(step)} is damaged: {first_line(error)}.") from error
        return Checkpoint(progress, arrays)

    def read_latest(self) -> Checkpoint | None:
        """The newest undamaged checkpoint, or None if the run has no checkpoints."""
        return self._read_first(self.steps)

    def read_best(self) -> Checkpoint | None:
        """The undamaged checkpoint with the highest return, or None if the run has no checkpoints."""
        return self._read_first(self.steps_by_score)

    def add(self, checkpoint: Checkpoint, rank: int = 0) -> None:
        """Adds a checkpoint unless its step has one. Hosts that have lost each other may all call this at once."""
        whole = self._folder / str(checkpoint.progress["step"])
        partial = whole.with_name(f"{whole.name}.host-{rank}{PARTIAL}")
        if whole.exists():
            return
        try:
            shutil.rmtree(partial, ignore_errors=True)  # An earlier try may have failed to remove it.
            partial.mkdir(parents=True)
            _save_arrays(partial / "state", checkpoint.arrays)
            progress = checkpoint.progress | {"checksum": _checksum(checkpoint.arrays)}
            (partial / "progress.json").write_text(json.dumps(progress))
            for file in (found for found in partial.rglob("*") if found.is_file()):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
            partial.rename(whole)
        except OSError:
            if not whole.exists():  # If it does, another host came first.
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int, host_files: HostFiles) -> None:
        """Removes all but the latest `keep`, the best, and the latest whose host files are all there.

        Every host calls this when it has written its share, so the last to finish removes what is superseded.
        """
        steps, best = self.steps(), self.steps_by_score()[:1]
        whole = next(filter(host_files.are_all_there, map(self._readable_progress, steps)), {})
        # While a slower host is a save behind, the checkpoint that it is about to complete must stay.
        kept = steps[: keep if whole.get("step") in steps[:1] else max(keep, 2)]
        for old in set(steps) - {*kept, *best, whole.get("step")}:
            with contextlib.suppress(FileNotFoundError):  # Another host came first.
                # Renaming it first means that no reader meets a checkpoint that is half removed.
                shutil.rmtree((self._folder / str(old)).rename(self._folder / f"{old}{PARTIAL}"), ignore_errors=True)
        host_files.remove_older(whole, kept)

    def set_aside_after(self, step: int) -> None:
        """Renames the checkpoints after that step to `.damaged`, since the resumed run has passed over them."""
        for later in (found for found in self.steps() if found > step):
            shutil.rmtree(self._folder / f"{later}.damaged", ignore_errors=True)
            (self._folder / str(later)).rename(self._folder / f"{later}.damaged")

    def tidy(self) -> None:
        """Removes what a killed run left half written, and makes the folder.

        A run that has no such folder later on has therefore had it deleted, and was not merely killed before a save.
        """
        self._folder.mkdir(exist_ok=True)
        for partial in self._folder.glob(f"*{PARTIAL}"):
            shutil.rmtree(partial, ignore_errors=True)

    def _read_first(self, in_order: Callable[[], list[int]]) -> Checkpoint | None:
        """The first undamaged checkpoint in that order. If a live run removes one meanwhile, it lists them again."""
        damaged: dict[int, OribiError] = {}
        removed = 0
        while removed < _MOST_TRIES and (steps := [step for step in in_order() if step not in damaged]):
            try:
                checkpoint = self.read(steps[0])
            except OribiError as error:
                if steps[0] in self.steps():
                    damaged[steps[0]] = error
                else:
                    removed += 1
                continue
            for fault in damaged.values():
                _log.warning(f"{fault} Using that of step {steps[0]:,}.")
            return checkpoint
        if removed == _MOST_TRIES:
            raise OribiError(f"{self._folder} is replaced faster than it can be read. Raise keep_checkpoints.")
        if damaged:
            raise OribiError(f"{next(iter(damaged.values()))} No other is whole. Start again in another folder.")
        return None

    def _read_progress(self, step: int) -> dict[str, Any]:
        progress = json.loads((self._folder / str(step) / "progress.json").read_bytes())
        if not isinstance(progress, dict) or type(progress.get("step")) is not int or progress["step"] != step:
            raise ValueError("its progress.json is not for this step")
        return progress

    def _readable_progress(self, step: int) -> dict[str, Any]:
        try:
            return self._read_progress(step)
        except (OSError, ValueError):
            return {}


class Checkpointer(Listener):
    """The listener that saves a run every `checkpoint_seconds`, after each evaluation, and when training ends.

    Each host writes its own host files, and rank 0 writes the checkpoint. No host waits for another. After a host is
    lost, each one that is left writes the checkpoint alone. `saved_step` is the step that the run resumed from, if any.
    """

    def __init__(
        self,
        run: Path,
        loop: TrainingLoop,
        hosts: Hosts,
        settings: RunSettings,
        saved_step: int | None,
        say: Callable[[str], None],
    ) -> None:
        self._run, self._loop, self._settings, self._say = run, loop, settings, say
        self._hosts, self._alone = hosts, False
        self._checkpoints, self._host_files = Checkpoints(run), HostFiles(run, hosts)
        self._writing: concurrent.futures.Future[None] | None = None
        self._saved_step, self._saved_at = saved_step, time.monotonic()

    def wants_report(self) -> bool:
        idle = self._writing is None or self._writing.done()
        return idle and time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds

    def on_report(self, report: Report, hosts: Hosts) -> None:
        is_last = hosts.count < self._hosts.count  # A host reports by itself only just before `on_stop`.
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
        """Copies the state and starts writing it. If the previous write failed, it warns and goes on."""
        try:
            self._wait()
        except RunFailed as error:
            _log.warning(f"{error} Training goes on.")
        step = self._loop.progress.steps
        if step == self._saved_step:
            return
        metrics = report if report.get("step") == step else {}
        numbers: dict[str, Any] = {
            "score": metrics.get("evaluation_return", metrics.get("episode_return")),
            "score_is_evaluation": "evaluation_return" in metrics,
        }
        arrays: dict[str, np.ndarray] = {}
        fetches: dict[str, HostArrays] = {}
        for state in (component.get_state() for component in self._loop):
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
        """Writes the host files and then the checkpoint, so that a checkpoint is whole when it appears.

        The weights matter most, though. They are saved even if the host files fail, and first if those are large.
        """
        if is_large:
            self._add(checkpoint)
        try:
            sync_logs(self._run)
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
    """Runs the write in a new process that belongs to no group of hosts.

    On several hosts, orbax talks to rank 0 even to write alone, and would wait for ever if rank 0 is frozen.
    """
    command = [sys.executable, "-P", "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        command, input=pickle.dumps(write), env=variables, capture_output=True, start_new_session=True
    )
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])


def resume(run: Path, loop: TrainingLoop, hosts: Hosts, settings: RunSettings) -> bool:
    """Restores each component from the latest usable checkpoint, and cuts the logs back to it.

    Returns false if the run starts from its beginning. All hosts call this together.
    """
    checkpoints, host_files = Checkpoints(run), HostFiles(run, hosts)
    checkpoint = checkpoints.read_latest()
    step = _agreed_step(run, checkpoint, hosts)
    if step > settings.steps:
        raise OribiError(f"{run} is at step {step:,} already. Raise steps to extend it.")
    is_finished = step == settings.steps  # A finished run needs no host files.
    try:
        if checkpoint and not is_finished:
            checkpoint = _latest_exact(run, checkpoint, hosts, settings)
        step = _agreed_step(run, checkpoint, hosts)
        if checkpoint:
            for component in loop:
                component.set_state(_StoredCheckpoint(run, checkpoint, None if is_finished else host_files))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise OribiError(f"The progress.json of step {step:,} in {run} is damaged: {error!r}.") from error
    if hosts.leads:
        checkpoints.set_aside_after(step)  # This comes first, so that after a kill no log is behind a checkpoint.
        if checkpoint:
            cut_back_logs(run, step)
        else:
            set_logs_aside(run, settings.steps)
        host_files.remove_after(step)
    hosts.sum(0)  # A barrier: no host may write before rank 0 has tidied up.
    return checkpoint is not None


@dataclasses.dataclass(frozen=True)
class _StoredCheckpoint:
    """A checkpoint and its host files, as the `StoredState` from which components restore themselves."""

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


def _agreed_step(run: Path, checkpoint: Checkpoint | None, hosts: Hosts) -> int:
    """The checkpoint's step, or -1 without one. Raises unless all hosts have chosen the same."""
    step = checkpoint.progress["step"] if checkpoint else -1
    if len(set(hosts.gather(step=step)["step"])) > 1:
        raise OribiError(f"The hosts see different checkpoints in {run}. Put out on a shared file system.")
    return step


def _latest_exact(run: Path, newest: Checkpoint, hosts: Hosts, settings: RunSettings) -> Checkpoint | None:
    """The latest checkpoint whose host files are sound on every host, or None for the run's beginning.

    A run may go back to a checkpoint that has env states, or by as much time as a kill could cost it. A run that would
    have to go back further is refused.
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
    affordable = max(3 * settings.checkpoint_seconds, _REPEATABLE_SECONDS)
    if ENV_STATES in listed_kinds(start) or newest.progress["seconds"] - start["seconds"] <= affordable:
        _log.warning(f"{fault} The run takes its steps again from step {start['step']:,}.")
        return chosen
    remedy = (
        "set checkpoint_replay=False to go on with an empty replay"
        if not is_format_1(newest.progress) and is_whole(newest, [ENV_STATES])
        else f"start a new run from its weights, with init_from={str(run)!r} and another out"
    )
    raise OribiError(f"{fault} Restore that file, or {remedy}.")


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    return zlib.crc32(repr([(name, zlib.crc32(arrays[name].tobytes())) for name in sorted(arrays)]).encode())


@contextlib.contextmanager
def _plain_os_errors() -> Iterator[None]:
    """Raises the OSError behind an error of tensorstore, which names a full disk only after several lines of paths."""
    try:
        yield
    except ValueError as error:
        if found := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise


@_plain_os_errors()
def _save_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """Writes arrays with orbax. If this raises, the folder may look whole and must be thrown away."""
    write_errors: list[Exception] = []
    try:
        _orbax_checkpointer(write_errors).save(folder, arrays)
    finally:
        if write_errors:
            raise write_errors[0]


@_plain_os_errors()
def _restore_arrays(folder: Path) -> dict[str, np.ndarray]:
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # A notebook's event loop would be in orbax's way.
        return thread.submit(lambda: _orbax_checkpointer([]).restore(folder)).result()


def _orbax_checkpointer(write_errors: list[Exception]) -> Any:
    """An orbax checkpointer that waits for no other host, and adds each write that fails to `write_errors`."""
    import orbax.checkpoint as ocp  # It is slow to import, and a new run needs it only at its first save.

    class QuietHandler(ocp.type_handlers.NumpyHandler):
        """Abandons no array in flight when another one fails. Each abandoned array would print a traceback later."""

        async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
            arrays: list[np.ndarray] = []
            for info in infos:
                arrays += await super().deserialize([info])
            return arrays

        # orbax has no public hook for a single write, so this overrides a private one. A test fails if that changes.
        # Writes stay concurrent: one by one, they take four times as long and make two files an array.
        async def _open_and_write(self, *args: Any, **kwargs: Any) -> None:
            try:
                await super()._open_and_write(*args, **kwargs)
            except Exception as error:
                write_errors.append(error)

    rank = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, QuietHandler()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # orbax warns without it.
    )
    trees = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=handlers)
    return ocp.Checkpointer(trees, multiprocessing_options=alone)

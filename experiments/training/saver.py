"""Saves a running system in the background, and brings it back."""

import concurrent.futures
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError, RunFailed
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints, name_arrays
from oribi.experiments.storage.run_folder import replacing
from oribi.experiments.training.plan import Plan
from oribi.runtime.feeds import ReplayFeed
from oribi.runtime.placement import available_memory
from oribi.runtime.system import System

_LARGEST_COPIED_REPLAY = 2**30
_log = logging.getLogger("oribi")


class Saver:
    """Rank 0 writes the checkpoint. Each host writes its own replay, and keeps only the latest."""

    def __init__(self, run: Path, plan: Plan) -> None:
        self._settings, self._blueprint, self._hosts = plan.settings, plan.blueprint, plan.blueprint.hosts
        self._run, self._checkpoints = run, Checkpoints(run)
        self._replay_file = run / "replay" / f"host-{self._hosts.rank}-of-{self._hosts.count}.npz"
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="oribi-saver")
        self._writing: concurrent.futures.Future[None] | None = None
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()

    def resume(self) -> tuple[System, dict[str, Any]] | None:
        """The system as last saved and its progress, or None if nothing was saved."""
        checkpoint = self._checkpoints.read_latest()
        step = checkpoint.progress["step"] if checkpoint else -1
        if len(set(self._hosts.gather(step=step)["step"])) > 1:
            raise OribiError(f"The hosts see different checkpoints in {self._run}. Put out on a shared file system.")
        if checkpoint is None:
            return None
        if step > self._settings.steps:
            raise OribiError(f"{self._run} is at step {step:,} already. Raise steps to extend it.")
        if self._hosts.rank == 0:
            self._checkpoints.set_aside_after(step)
        learner, progress = self._blueprint.learner, checkpoint.progress
        learner.restore(checkpoint.fill(learner.state_shapes(), f"The run at {self._run}"))
        learner.updates, learner.skipped_updates = progress["updates"], progress["skipped_updates"]
        system = self._with_replay(System(self._blueprint, step))
        system.episodes.recent.extend(map(tuple, progress["recent_episodes"]))
        if self._hosts.rank == 0:
            system.episodes.count, system.earlier_restarts = progress["episodes"], progress["env_restarts"]
        self._saved_step = step
        return system, progress

    @property
    def due(self) -> bool:
        idle = self._writing is None or self._writing.done()
        return idle and time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds

    def save(self, system: System, report: dict[str, Any]) -> None:
        """Copies the state as of `report` and starts writing it. If an earlier write failed, that is logged."""
        try:
            self.wait()
        except RunFailed as error:
            _log.warning(f"{error} Training goes on.")
        if system.steps == self._saved_step:
            return
        self._saved_step, self._saved_at = system.steps, time.monotonic()
        checkpoint = None
        if self._hosts.rank == 0:
            counters = ("step", "seconds", "updates", "skipped_updates", "episodes", "env_restarts")
            progress = {name: report[name] for name in counters} | {
                "recent_episodes": list(system.episodes.recent),
                "score": report.get("evaluation_return", report.get("episode_return")),
                "score_is_evaluation": "evaluation_return" in report,
            }
            checkpoint = Checkpoint(progress, name_arrays(system.learner.export()))
        saves_replay = isinstance(system.feed, ReplayFeed) and self._settings.checkpoint_replay
        replay = system.feed.buffer.arrays() if isinstance(system.feed, ReplayFeed) and saves_replay else {}
        # A large replay is written in place while training pauses, because a copy would double the run's memory.
        copied = sum(x.nbytes for x in replay.values()) < min(_LARGEST_COPIED_REPLAY, available_memory() / 2)
        replay = {name: x.copy() for name, x in replay.items()} if copied else replay
        self._writing = self._thread.submit(self._write, checkpoint, replay)
        if not copied:
            concurrent.futures.wait([self._writing])

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing and (error := writing.exception()):
            self._saved_step = None
            cause = str(error).partition("\n")[0][:300]
            raise RunFailed(f"Saving to {self._run} FAILED: {cause}. Earlier checkpoints are unharmed.") from error

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, checkpoint: Checkpoint | None, replay: dict[str, Any]) -> None:
        if checkpoint and checkpoint.progress["step"] not in self._checkpoints.steps():
            self._checkpoints.write(checkpoint)
        if replay:
            self._replay_file.parent.mkdir(exist_ok=True)
            with replacing(self._replay_file) as file:
                np.savez(file, **replay)

    def _with_replay(self, system: System) -> System:
        if not isinstance(system.feed, ReplayFeed) or system.finished or not self._replay_file.exists():
            return system
        try:
            with zipfile.ZipFile(self._replay_file) as archive:
                system.feed.buffer.restore(lambda name, array: _read_into(archive, name, array))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            _log.warning(f"{self._replay_file} is damaged ({error}). Replay is refilled before learning goes on.")
            return System(self._blueprint, system.steps)
        return system


def _read_into(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    """Like `np.load`, but piece by piece into an existing array, so that a large replay is never held twice."""
    with archive.open(f"{name}.npy") as file:
        np.lib.format.read_magic(file)
        if np.lib.format.read_array_header_1_0(file) != (array.shape, False, array.dtype):
            raise ValueError(f"{name} has another shape")
        raw = array.reshape(-1).view(np.uint8)
        for piece in np.array_split(raw, 1 + len(raw) // 2**24):
            piece[:] = np.frombuffer(file.read(len(piece)), np.uint8)

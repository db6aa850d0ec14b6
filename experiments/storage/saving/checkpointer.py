"""The listener that saves a run in the background."""

import concurrent.futures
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

from oribi.errors import RunFailed, first_line
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage.saving.checkpoints import Checkpoint, Checkpoints, name_arrays
from oribi.experiments.storage.saving.host_file import HostFile
from oribi.runtime.components import Components
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.machine import available_memory
from oribi.runtime.reporting import Listener, Report

_MOST_COPIED_BYTES = 2**30
_log = logging.getLogger("oribi")


class Checkpointer(Listener):
    """Saves every `checkpoint_seconds`, after each evaluation, and when training ends.

    Rank 0 writes the checkpoint, and each host its own file. `saved_step` is the step that the run resumed from.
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
        self._rank, self._alone = hosts.rank, False
        self._checkpoints, self._host_file = Checkpoints(run), HostFile(run, hosts)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="oribi-checkpointer")
        self._writing: concurrent.futures.Future[None] | None = None
        self._saved_step, self._saved_at = saved_step, time.monotonic()

    def wants_report(self) -> bool:
        idle = self._writing is None or self._writing.done()
        return idle and time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds

    def on_report(self, report: Report, hosts: Hosts) -> None:
        if hosts.sum(self.wants_report() or "evaluation_return" in report):
            self._save(report)

    def on_save(self, last_report: Report) -> None:
        self._save(last_report)
        self._wait()

    def on_stop(self, last_report: Report, alone: bool) -> None:
        if alone and self._rank != 0:
            self._alone, self._saved_step = True, None  # Rank 0 may never have written what this host counts as saved.
        self.on_save(last_report)
        self._say(f"Saved step {self._saved_step:,} in {self._settings.out}.")

    def close(self) -> None:
        self._thread.shutdown()

    def _save(self, report: Report) -> None:
        """Copies the state and starts writing it. If the previous write failed, that is logged."""
        try:
            self._wait()
        except RunFailed as error:
            _log.warning(f"{error} Training goes on.")
        if self._components.progress.steps == self._saved_step:
            return
        self._saved_step, self._saved_at = self._components.progress.steps, time.monotonic()
        numbers: dict[str, Any] = {
            "score": report.get("evaluation_return", report.get("episode_return")),
            "score_is_evaluation": "evaluation_return" in report,
        }
        arrays: dict[str, np.ndarray] = {}
        host_arrays: dict[str, np.ndarray] = {}
        for component in self._components:
            state = component.get_state()
            numbers |= state.numbers
            arrays |= name_arrays(state.arrays)
            host_arrays |= state.host_arrays | (state.replay() if self._settings.checkpoint_replay else {})
        # A copy of a large replay would double the run's memory, so training pauses while the live one is written.
        copied = sum(x.nbytes for x in host_arrays.values()) < min(_MOST_COPIED_BYTES, available_memory() / 2)
        if copied:
            host_arrays = {name: x.copy() for name, x in host_arrays.items()}
        self._writing = self._thread.submit(self._write, Checkpoint(numbers, arrays), host_arrays)
        if not copied:
            concurrent.futures.wait([self._writing])

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing and (error := writing.exception()):
            self._saved_step = None
            cause = first_line(error)
            raise RunFailed(f"Saving to {self._run} FAILED: {cause}. Earlier checkpoints are unharmed.") from error

    def _write(self, checkpoint: Checkpoint, host_arrays: dict[str, np.ndarray]) -> None:
        if self._rank == 0:
            self._checkpoints.write(checkpoint, self._settings.keep_checkpoints)
        elif self._alone:  # Rank 0 may be the one that is lost.
            _in_another_process(functools.partial(self._checkpoints.add, checkpoint, self._rank))
        if host_arrays:
            self._host_file.write(host_arrays)


def _in_another_process(write: Callable[[], None]) -> None:
    """On several hosts, orbax talks to rank 0 even to write alone, and would wait for ever on one that is frozen."""
    command = [sys.executable, "-P", "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        command, input=pickle.dumps(write), env=variables, capture_output=True, start_new_session=True
    )
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])

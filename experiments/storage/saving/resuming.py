"""Bringing a run's components back to their last checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.storage.saving import history
from oribi.experiments.storage.saving.checkpoints import Checkpoint, Checkpoints
from oribi.experiments.storage.saving.host_file import HostFile
from oribi.runtime.components import Components
from oribi.runtime.hardware.hosts import Hosts
from oribi.trees import Tree


@dataclasses.dataclass(frozen=True)
class _Stored:
    """A checkpoint as a `StoredState`."""

    run: Path
    checkpoint: Checkpoint
    host_file: HostFile | None

    @property
    def numbers(self) -> dict[str, Any]:
        return self.checkpoint.progress

    def read_arrays(self, shapes: dict[str, Tree]) -> dict[str, Tree]:
        return self.checkpoint.fill(shapes, f"The run at {self.run}")

    def read_host_arrays(self, into: dict[str, np.ndarray]) -> bool:
        return self.host_file is not None and self.host_file.read(into)


def resume(run: Path, components: Components, hosts: Hosts) -> bool:
    """Gives each component its stored state, and brings the logs in line. All hosts call this together.

    Returns false if nothing was saved.
    """
    checkpoints = Checkpoints(run)
    checkpoint = checkpoints.read_latest()
    step = checkpoint.progress["step"] if checkpoint else -1
    if len(set(hosts.gather(step=step)["step"])) > 1:
        raise OribiError(f"The hosts see different checkpoints in {run}. Put out on a shared file system.")
    if checkpoint is None:
        if hosts.leads:
            history.set_aside(run, components.progress.total_steps)
        return False
    steps_left = components.progress.total_steps - step
    if steps_left < 0:
        raise OribiError(f"{run} is at step {step:,} already. Raise steps to extend it.")
    stored = _Stored(run, checkpoint, HostFile(run, hosts) if steps_left else None)  # A finished run needs no replay.
    try:
        for component in components:
            component.set_state(stored)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise OribiError(f"The progress.json of step {step:,} in {run} is damaged: {error!r}.") from error
    if hosts.leads:
        checkpoints.set_aside_after(step)
        history.cut_back(run, step)
    return True

"""Bringing a run's components back to their last whole checkpoint."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage.saving import history
from oribi.experiments.storage.saving.checkpoints import Checkpoint, Checkpoints
from oribi.experiments.storage.saving.host_files import HostFiles, needed_kinds
from oribi.runtime.component import ENV_STATES, REPLAY
from oribi.runtime.components import Components
from oribi.runtime.hardware.hosts import Hosts
from oribi.trees import Tree

_LEAST_SECONDS_TO_REPEAT = 60.0  # So much training may always be repeated, to keep a run exact.
_log = logging.getLogger("oribi")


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

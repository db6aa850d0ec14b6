"""Host files: the .npz files in which each host saves its replay and the states of its JAX envs.

A checkpoint holds what is the same on every host, and these files hold what differs. Each belongs to one step, and the
checkpoint of that step lists the kinds of file that it needs.
"""

import contextlib
import logging
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import first_line
from oribi.experiments.storage.run_folder import PARTIAL, replacing
from oribi.runtime.component import ENV_STATES, REPLAY
from oribi.runtime.hosts import Hosts

_Progress = dict[str, Any]  # the contents of a checkpoint's progress.json

_KINDS = (ENV_STATES, REPLAY)
_NAME = re.compile(r"host-(\d+)-of-(\d+)(?:\.(\d+))?\.npz")
_NO_STEP = -1  # stands for the step of a file in format 1
_INSTEAD = {ENV_STATES: "The envs begin new episodes.", REPLAY: "Replay is refilled before learning goes on."}
_BYTES_PER_READ = 2**24
_log = logging.getLogger("oribi")


class HostFiles:
    """The host files of one run. This host writes and reads its own, and may remove those of any host."""

    def __init__(self, run: Path, hosts: Hosts) -> None:
        self._run, self._host = run, (hosts.rank, hosts.count)

    def write(self, kind: str, step: int, arrays: dict[str, Any]) -> None:
        """Writes this host's file of that kind and step, which appears whole or not at all."""
        (self._run / kind).mkdir(exist_ok=True)
        with replacing(self._path(kind, step, *self._host)) as file:
            np.savez(file, **arrays)

    def are_all_there(self, progress: _Progress) -> bool:
        """Whether every host has written the files that a checkpoint needs."""
        count, step = progress.get("hosts", 1), progress.get("step")
        return (
            isinstance(count, int)
            and isinstance(step, int)
            and all(
                self._path(kind, step, rank, count).exists() for kind in listed_kinds(progress) for rank in range(count)
            )
        )

    def find_fault(self, progress: _Progress, kinds: list[str]) -> str | None:
        """Describes a missing or damaged file of those kinds that keeps this host from resuming exactly, if any.

        Only a checkpoint that has env states, from the same number of hosts, promises to resume exactly.
        """
        step = progress["step"]
        if is_format_1(progress):
            path = self._path(REPLAY, _NO_STEP, *self._host)
            with contextlib.suppress(Exception), np.load(path) as arrays:  # `read` warns of any damage.
                return None if arrays["older.step"] == step else f"{path} is from another step"
        if ENV_STATES not in listed_kinds(progress) or progress.get("hosts") != self._host[1]:
            return None
        for path in (self._path(kind, step, *self._host) for kind in listed_kinds(progress) if kind in kinds):
            with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
                if archive.testzip() is None:
                    continue
            return f"{path} is {'damaged' if path.exists() else 'missing'}"
        return None

    def read(self, kind: str, progress: _Progress, into: dict[str, np.ndarray]) -> bool:
        """Overwrites each array in `into` with the stored one of its name, and returns whether that succeeded.

        If the checkpoint's own replay is missing, the latest earlier one is read, with a warning.
        """
        step = progress["step"]
        if is_format_1(progress):
            path = self._path(REPLAY, _NO_STEP, *self._host)
            return path.exists() and _read_file(path, kind, into)
        if kind not in listed_kinds(progress):
            return False
        path = self._path(kind, step, *self._host)
        if path.exists():
            return _read_file(path, kind, into)
        earlier = {when: found for found, host, when in self._list(kind) if host == self._host and when < step}
        if kind == REPLAY and earlier:
            _log.warning(f"{path} is missing, so the run goes on with the earlier replay in {earlier[max(earlier)]}.")
            return _read_file(earlier[max(earlier)], kind, into)
        cause = "is missing" if progress.get("hosts") == self._host[1] else "was not saved by another number of hosts"
        _log.warning(f"{path} {cause}. {_INSTEAD[kind]}")
        return False

    def remove_older(self, whole: _Progress, kept_steps: list[int]) -> None:
        """Removes the replay of all steps before the checkpoint `whole`, and their env states unless they are kept."""
        if not is_format_1(whole):
            self._remove(lambda kind, step: step < whole["step"] and (kind == REPLAY or step not in kept_steps))

    def remove_after(self, last_step: int) -> None:
        """Removes the files of later steps, which will be taken again, and what a killed run left half written."""
        self._remove(lambda _, step: step > last_step)
        for kind in _KINDS:
            for partial in (self._run / kind).glob(f"host-*{PARTIAL}"):
                partial.unlink()

    def _remove(self, is_unwanted: Callable[[str, int], bool]) -> None:
        for kind in _KINDS:
            for path, _, step in list(self._list(kind)):
                if is_unwanted(kind, step):
                    path.unlink(missing_ok=True)  # Another host may come first.

    def _list(self, kind: str) -> Iterator[tuple[Path, tuple[int, int], int]]:
        """Lists the files of that kind, each with its host (the rank and the number of hosts) and its step."""
        for path in (self._run / kind).glob("host-*"):
            if found := _NAME.fullmatch(path.name):
                yield path, (int(found[1]), int(found[2])), int(found[3] or _NO_STEP)

    def _path(self, kind: str, step: int, rank: int, count: int) -> Path:
        return self._run / kind / f"host-{rank}-of-{count}{'' if step == _NO_STEP else f'.{step}'}.npz"


def listed_kinds(progress: _Progress) -> list[str]:
    """The kinds of host file that belong to a checkpoint."""
    listed = progress.get("host_files")
    return [kind for kind in _KINDS if isinstance(listed, list) and kind in listed]


def is_format_1(progress: _Progress) -> bool:
    """Whether a checkpoint is of format 1, in which each host has one file, for both kinds and with no step."""
    return "host_files" not in progress


def _read_file(path: Path, kind: str, into: dict[str, np.ndarray]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            if {f"{name}.npy" for name in into}.isdisjoint(archive.namelist()):  # The run did not save these arrays.
                return False
            for name, array in into.items():
                _read_array(archive, name, array)
    except Exception as error:  # Damaged bytes raise errors of many types.
        _log.warning(f"{path} is damaged or does not fit this run ({first_line(error)}). {_INSTEAD[kind]}")
        return False
    return True


def _read_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    """Reads an array piece by piece into an existing one, so that a large replay is never in memory twice."""
    with archive.open(f"{name}.npy") as file:
        np.lib.format.read_magic(file)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        if (shape, dtype.str[1:]) != (array.shape, array.dtype.str[1:]) or fortran_order:  # bfloat16 is stored as V2.
            raise ValueError(f"{name} has another shape")
        raw = array.reshape(-1).view(np.uint8)
        for piece in np.array_split(raw, 1 + len(raw) // _BYTES_PER_READ):
            piece[:] = np.frombuffer(file.read(len(piece)), np.uint8)

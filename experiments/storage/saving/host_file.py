"""Arrays that each host saves for itself, such as its replay. Only the latest are kept."""

import logging
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from oribi.experiments.storage.run_folder import replacing
from oribi.runtime.hardware.hosts import Hosts

_BYTES_PER_READ = 2**24
_log = logging.getLogger("oribi")


class HostFile:
    """Its name holds the number of hosts, so a run that resumes on another number finds none."""

    def __init__(self, run: Path, hosts: Hosts) -> None:
        self._path = run / "replay" / f"host-{hosts.rank}-of-{hosts.count}.npz"

    def write(self, arrays: dict[str, Any]) -> None:
        """Replaces the file, once the new one is whole."""
        self._path.parent.mkdir(exist_ok=True)
        with replacing(self._path) as file:
            np.savez(file, **arrays)

    def read(self, into: dict[str, np.ndarray]) -> bool:
        """Overwrites each array with the stored one of its name. Returns false if the file is missing or damaged."""
        if not self._path.exists():
            return False
        try:
            with zipfile.ZipFile(self._path) as archive:
                if {f"{name}.npy" for name in into}.isdisjoint(archive.namelist()):  # These were not to be saved.
                    return False
                for name, array in into.items():
                    _read_into(archive, name, array)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            _log.warning(f"{self._path} is damaged ({error}). Replay is refilled before learning goes on.")
            return False
        return True


def _read_into(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    """Like `np.load`, but piece by piece into an existing array, so that a large replay is never held twice."""
    with archive.open(f"{name}.npy") as file:
        np.lib.format.read_magic(file)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        if (shape, dtype) != (array.shape, array.dtype) or fortran_order:
            raise ValueError(f"{name} has another shape")
        raw = array.reshape(-1).view(np.uint8)
        for piece in np.array_split(raw, 1 + len(raw) // _BYTES_PER_READ):
            piece[:] = np.frombuffer(file.read(len(piece)), np.uint8)

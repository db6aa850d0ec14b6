"""The files that each host saves beside a checkpoint: the states of its JAX envs, and its replay.

Each file belongs to one step, and the checkpoint of that step lists the kinds of file that it needs. Format 1 lists
none. It has a single file for each host, which holds both kinds and has no step in its name.

Checkpoints: one folder for each, named by its step, that appears whole or not at all.
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oribi.errors import OribiError, first_line
from oribi.experiments.storage.run_folder import PARTIAL, replacing
from oribi.runtime.component import ENV_STATES, REPLAY
from oribi.runtime.hosts import Hosts
from oribi.types import Tree

Progress = dict[str, Any]  # the contents of a checkpoint's progress.json

_NAME = re.compile(r"host-(\d+)-of-(\d+)(?:\.(\d+))?\.npz")
_NO_STEP = -1  # stands for the step of a file in format 1
_INSTEAD = {ENV_STATES: "The envs begin new episodes.", REPLAY: "Replay is refilled before learning goes on."}
_BYTES_PER_READ = 2**24
_log = logging.getLogger("oribi")


def needed_kinds(progress: Progress) -> list[str]:
    """The kinds of file that each host saved with a checkpoint."""
    listed = progress.get("host_files")
    return [kind for kind in (ENV_STATES, REPLAY) if isinstance(listed, list) and kind in listed]


class HostFiles:
    """The host files of one run, as one of `hosts` sees them."""

    def __init__(self, run: Path, hosts: Hosts) -> None:
        self._run, self._host = run, (hosts.rank, hosts.count)

    def write(self, kind: str, step: int, arrays: dict[str, Any]) -> None:
        """Writes this host's file of that kind and step, which appears whole or not at all."""
        (self._run / kind).mkdir(exist_ok=True)
        with replacing(self._path(kind, step, *self._host)) as file:
            np.savez(file, **arrays)

    def are_all_there(self, progress: Progress) -> bool:
        """Whether every host has written the files that a checkpoint needs."""
        count, step = progress.get("hosts", 1), progress.get("step")
        return (
            isinstance(count, int)
            and isinstance(step, int)
            and all(
                self._path(kind, step, rank, count).exists() for kind in needed_kinds(progress) for rank in range(count)
            )
        )

    def find_fault(self, progress: Progress, kinds: list[str]) -> str | None:
        """Describes a file of those kinds that keeps this host from resuming exactly from a checkpoint, if one does.

        Only a checkpoint that has env states, from the same number of hosts, promises to resume exactly.
        """
        step = progress["step"]
        if "host_files" not in progress:
            path = self._path(REPLAY, _NO_STEP, *self._host)
            with contextlib.suppress(Exception), np.load(path) as arrays:  # `read` tells of any damage.
                return None if arrays["older.step"] == step else f"{path} is from another step"
        if ENV_STATES not in needed_kinds(progress) or progress.get("hosts") != self._host[1]:
            return None
        for path in (self._path(kind, step, *self._host) for kind in needed_kinds(progress) if kind in kinds):
            with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
                if archive.testzip() is None:
                    continue
            return f"{path} is {'damaged' if path.exists() else 'missing'}"
        return None

    def read(self, kind: str, progress: Progress, into: dict[str, np.ndarray]) -> bool:
        """Overwrites each array with this host's stored one of its name, and returns whether that has succeeded.

        If the checkpoint's own replay is missing, the latest before it is read, with a warning.
        """
        step = progress["step"]
        if "host_files" not in progress:
            path = self._path(REPLAY, _NO_STEP, *self._host)
            return path.exists() and _read(path, kind, into)
        if kind not in needed_kinds(progress):
            return False
        path = self._path(kind, step, *self._host)
        if path.exists():
            return _read(path, kind, into)
        earlier = {when: found for found, host, when in self._list(kind) if host == self._host and when < step}
        if kind == REPLAY and earlier:
            _log.warning(f"{path} is missing, so the run goes on with the earlier replay in {earlier[max(earlier)]}.")
            return _read(earlier[max(earlier)], kind, into)
        cause = "is missing" if progress.get("hosts") == self._host[1] else "was not saved by another number of hosts"
        _log.warning(f"{path} {cause}. {_INSTEAD[kind]}")
        return False

    def remove_older(self, whole: Progress, kept_steps: list[int]) -> None:
        """Removes all replay from before the checkpoint `whole`, and older env states of steps that are not kept."""
        if "host_files" in whole:
            self._remove(lambda kind, step: step < whole["step"] and (kind == REPLAY or step not in kept_steps))

    def remove_after(self, last_step: int) -> None:
        """Removes the files of later steps, which will be taken again, and what a killed run left half written."""
        self._remove(lambda _, step: step > last_step)
        for kind in (ENV_STATES, REPLAY):
            for partial in (self._run / kind).glob(f"host-*{PARTIAL}"):
                partial.unlink()

    def _remove(self, is_unwanted: Callable[[str, int], bool]) -> None:
        for kind in (ENV_STATES, REPLAY):
            for path, _, step in list(self._list(kind)):
                if is_unwanted(kind, step):
                    path.unlink(missing_ok=True)  # Another host may come first.

    def _list(self, kind: str) -> Iterator[tuple[Path, tuple[int, int], int]]:
        """Each file of that kind, with its host's rank and the number of hosts, and its step."""
        for path in (self._run / kind).glob("host-*"):
            if found := _NAME.fullmatch(path.name):
                yield path, (int(found[1]), int(found[2])), int(found[3] or _NO_STEP)

    def _path(self, kind: str, step: int, rank: int, count: int) -> Path:
        return self._run / kind / f"host-{rank}-of-{count}{'' if step == _NO_STEP else f'.{step}'}.npz"


def _read(path: Path, kind: str, into: dict[str, np.ndarray]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            if {f"{name}.npy" for name in into}.isdisjoint(archive.namelist()):  # These were not to be saved.
                return False
            for name, array in into.items():
                _read_into(archive, name, array)
    except Exception as error:  # Damaged bytes raise errors of many types.
        _log.warning(f"{path} is damaged or does not fit this run ({first_line(error)}). {_INSTEAD[kind]}")
        return False
    return True


def _read_into(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    """Like `np.load`, but piece by piece into an existing array, so that a large replay is never held twice."""
    with archive.open(f"{name}.npy") as file:
        np.lib.format.read_magic(file)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        if (shape, dtype.str[1:]) != (array.shape, array.dtype.str[1:]) or fortran_order:  # bfloat16 is stored as V2.
            raise ValueError(f"{name} has another shape")
        raw = array.reshape(-1).view(np.uint8)
        for piece in np.array_split(raw, 1 + len(raw) // _BYTES_PER_READ):
            piece[:] = np.frombuffer(file.read(len(piece)), np.uint8)


_MOST_TRIES = 20  # at reading a live run, whose checkpoints may be removed meanwhile


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The contents of progress.json, and the arrays by their path."""

    progress: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def fill(self, shapes: Tree, whose: str) -> Tree:
        """The stored arrays in the structure of `shapes`. orbax itself does not check NumPy shapes."""

        def stored(path: Any, wanted: Any) -> np.ndarray:
            name = _name(path)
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
    """The tree's arrays by their path. Empty ones are left out, because orbax cannot store them."""
    return {_name(path): array for path, array in jax.tree.leaves_with_path(tree) if array.size}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "|")


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    return zlib.crc32(repr([(name, zlib.crc32(arrays[name].tobytes())) for name in sorted(arrays)]).encode())


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def steps(self) -> list[int]:
        """Newest first."""
        return sorted((int(found.name) for found in self._folder.glob("*") if found.name.isdecimal()), reverse=True)

    def steps_by_score(self) -> list[int]:
        """Best first. Any evaluation counts above any return from training, and a newer one wins a tie."""

        def rank(step: int) -> tuple[bool, bool, float]:
            progress = self._readable_progress(step)
            scored = isinstance(progress.get("score"), int | float)
            return scored, scored and bool(progress.get("score_is_evaluation")), progress["score"] if scored else 0

        return sorted(self.steps(), key=rank, reverse=True)

    def has_diverged(self) -> bool:
        """Whether the newest was saved after an update that was not finite."""
        return any(self._readable_progress(step).get("diverged") for step in self.steps()[:1])

    def read(self, step: int) -> Checkpoint:
        """Raises if it is damaged."""
        from oribi.experiments.storage import arrays as array_store

        try:
            progress = self._read_progress(step)
            arrays = array_store.restore(self._folder / str(step) / "state")
            if _checksum(arrays) != progress["checksum"]:
                raise ValueError("its checksum does not match")
        except Exception as error:
            raise OribiError(f"The checkpoint {self._folder / str(step)} is damaged: {first_line(error)}.") from error
        return Checkpoint(progress, arrays)

    def read_latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there are none."""
        return self._read_first(self.steps)

    def read_best(self) -> Checkpoint | None:
        """The whole checkpoint with the highest score, or None if there are none."""
        return self._read_first(self.steps_by_score)

    def _read_first(self, in_order: Callable[[], list[int]]) -> Checkpoint | None:
        """Passes over damaged ones with a warning. If a live run removes one meanwhile, it looks again."""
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

    def set_aside_after(self, step: int) -> None:
        """Renames the later checkpoints, which a resumed run has passed over."""
        for later in (found for found in self.steps() if found > step):
            shutil.rmtree(self._folder / f"{later}.damaged", ignore_errors=True)
            (self._folder / str(later)).rename(self._folder / f"{later}.damaged")

    def tidy(self) -> None:
        """Removes what a killed run left half written. It also makes the folder, whose absence then has a meaning."""
        self._folder.mkdir(exist_ok=True)
        for partial in self._folder.glob(f"*{PARTIAL}"):
            shutil.rmtree(partial, ignore_errors=True)

    def were_removed(self) -> bool:
        """Whether the folder itself is gone."""
        return not self._folder.exists()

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

    def add(self, checkpoint: Checkpoint, rank: int = 0) -> None:
        """Adds a checkpoint unless its step has one. Hosts that have lost each other may all call this at once."""
        from oribi.experiments.storage import arrays as array_store

        whole = self._folder / str(checkpoint.progress["step"])
        partial = whole.with_name(f"{whole.name}.host-{rank}{PARTIAL}")
        if whole.exists():
            return
        try:
            shutil.rmtree(partial, ignore_errors=True)  # An earlier try may have failed to remove it.
            partial.mkdir(parents=True)
            array_store.save(partial / "state", checkpoint.arrays)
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

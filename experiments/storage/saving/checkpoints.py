"""Checkpoints: one folder for each, named by its step, that appears whole or not at all."""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oribi.errors import OribiError, first_line
from oribi.experiments.storage.run_folder import PARTIAL
from oribi.experiments.storage.saving.host_files import HostFiles
from oribi.trees import Tree

_MOST_TRIES = 20  # at reading a live run, whose checkpoints may be removed meanwhile
_log = logging.getLogger("oribi")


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
        from oribi.experiments.storage.saving import array_store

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
        from oribi.experiments.storage.saving import array_store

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

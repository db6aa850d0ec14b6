"""Checkpoints: one folder for each, named by its step, that appears whole or not at all."""

import dataclasses
import json
import logging
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oribi.errors import OribiError, first_line
from oribi.experiments.storage.run_folder import PARTIAL
from oribi.trees import Tree

_KEPT_LATEST = 2  # One more than is needed, in case the newest is damaged.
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
    """Those of one run."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def steps(self) -> list[int]:
        """Newest first."""
        return sorted((int(found.name) for found in self._folder.glob("*") if found.name.isdigit()), reverse=True)

    def best_step(self) -> int | None:
        """That of the highest score. Any evaluation counts above any return from training."""
        scores = {}
        for step in self.steps():
            try:
                progress = self._read_progress(step)
            except (OSError, ValueError):
                continue
            if progress["score"] is not None:
                scores[step] = progress["score_is_evaluation"], progress["score"]
        return max(scores, key=scores.__getitem__, default=None)

    def read(self, step: int) -> Checkpoint:
        """Raises if it is damaged."""
        from oribi.experiments.storage import array_store

        try:
            progress = self._read_progress(step)
            arrays = array_store.restore(self._folder / str(step) / "state")
            if _checksum(arrays) != progress["checksum"]:
                raise ValueError("its checksum does not match")
        except Exception as error:
            raise OribiError(f"The checkpoint {self._folder / str(step)} is damaged: {first_line(error)}.") from error
        return Checkpoint(progress, arrays)

    def read_latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if none was ever written."""
        steps = self.steps()
        for step in steps:
            try:
                return self.read(step)
            except OribiError as error:
                if step == steps[-1]:
                    raise OribiError(f"{error} There is no earlier one. Start again in another folder.") from None
                _log.warning(f"{error} Using an earlier one.")
        return None

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that a resumed run has passed over."""
        for later in (found for found in self.steps() if found > step):
            shutil.rmtree(self._folder / f"{later}.damaged", ignore_errors=True)
            (self._folder / str(later)).rename(self._folder / f"{later}.damaged")

    def write(self, checkpoint: Checkpoint) -> None:
        """Adds it, and removes all but the latest and the best."""
        from oribi.experiments.storage import array_store

        step = checkpoint.progress["step"]
        partial = self._folder / f"{step}{PARTIAL}"
        try:
            self._remove_partial()
            partial.mkdir(parents=True)
            array_store.save(partial / "state", checkpoint.arrays)
            (partial / "progress.json").write_text(
                json.dumps(checkpoint.progress | {"checksum": _checksum(checkpoint.arrays)})
            )
            for file in (found for found in partial.rglob("*") if found.is_file()):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
            partial.rename(self._folder / str(step))
            for old in set(self.steps()[_KEPT_LATEST:]) - {self.best_step()}:
                # Renaming it first means that no reader meets a checkpoint that is half removed.
                (self._folder / str(old)).rename(self._folder / f"{old}{PARTIAL}")
        finally:
            self._remove_partial()

    def _remove_partial(self) -> None:
        for folder in self._folder.glob(f"*{PARTIAL}"):
            shutil.rmtree(folder, ignore_errors=True)

    def _read_progress(self, step: int) -> dict[str, Any]:
        return json.loads((self._folder / str(step) / "progress.json").read_bytes())

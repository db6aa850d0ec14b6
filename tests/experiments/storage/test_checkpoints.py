"""Checkpoints appear whole or not at all, and the latest and the best are kept."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints
from oribi.experiments.storage.host_files import HostFiles
from oribi.runtime.hosts import Hosts

RUN = Path("run")


def write(checkpoints, step, score=None, keep=2):
    checkpoints.add(Checkpoint({"step": step, "score": score, "score_is_evaluation": False}, {"x": np.ones(1)}))
    checkpoints.prune(keep, HostFiles(RUN, Hosts()))


def test_the_latest_and_the_best_are_kept():
    checkpoints = Checkpoints(RUN.resolve())
    for step, score in enumerate([1, 9, 3, None, 2, 4]):
        write(checkpoints, step, score)
    assert (checkpoints.steps(), checkpoints.steps_by_score()[0]) == ([5, 4, 1], 1)


def test_best_passes_over_a_damaged_checkpoint(caplog):
    checkpoints = Checkpoints(RUN.resolve())
    for step, score in enumerate([1, 9, 5, 2]):
        write(checkpoints, step, score, keep=3)
    shutil.rmtree(RUN / "checkpoints/1/state")
    assert checkpoints.read_best().progress["score"] == 5
    assert "checkpoints/1 is damaged" in caplog.text


@pytest.mark.parametrize("read", [Checkpoints.read_latest, Checkpoints.read_best])
def test_a_reader_follows_a_live_run_that_removes_what_it_was_reading(read, caplog):
    live, reader = Checkpoints(RUN.resolve()), Checkpoints(RUN.resolve())
    write(live, 1, score=1, keep=1)

    def read_after_pruning(step):
        if step < 3:
            write(live, step + 1, score=step + 1, keep=1)
        return live.read(step)

    reader.read = read_after_pruning
    assert read(reader).progress["step"] == 3
    assert not caplog.text


FAILING_DISK = """
import pathlib, resource, numpy as np, pytest, oribi
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints

checkpoints = Checkpoints(pathlib.Path("run").resolve())
arrays = {f"x{index}": np.random.default_rng(index).random(3000) for index in range(40)}
checkpoints.add(Checkpoint({"step": 1, "score": None}, arrays))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # Only the arrays are larger.
with pytest.raises(OSError, match="File too large$"):
    checkpoints.add(Checkpoint({"step": 2, "score": None}, arrays))
assert checkpoints.read_latest().progress["step"] == 1
for path in pathlib.Path("run").glob("**/d/*"):
    path.write_bytes(b"")
with pytest.raises(oribi.OribiError, match="is damaged"):
    checkpoints.read(1)
"""


def test_arrays_that_fail_to_be_written_or_read_raise_one_error_and_print_nothing_later():
    """This fails if orbax renames `NumpyHandler._open_and_write`, the one private name that Oribi uses of it."""
    result = subprocess.run([sys.executable, "-c", FAILING_DISK], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert os.listdir(RUN / "checkpoints") == ["1"]

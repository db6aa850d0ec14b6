"""Unfinished runs on JAX envs, stored by any release, go on with their envs, their lag and their replay.

For a new format: PYTHONPATH=tests python tests/releases/test_stored_jax_runs.py
"""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import oribi
from jax_envs import WALK
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.record import FORMAT_VERSION
from oribi.experiments.storage.run_folder import RunFolder, read_reports
from stored_runs import tidy
from support import AGENTS, SMALL, small_network

HOME = Path(__file__).resolve().parent / "stored_jax_runs"
STORED_AGENTS = {"impala": AGENTS["impala"].replace(batch_size=3), "r2d2": AGENTS["r2d2"]}  # With 3, unrolls wait.


def train_a_little(agent, out, **settings):
    with oribi.Trainer(agent, WALK, out=out, steps=400, report_every=100, **SMALL | settings) as trainer:
        return next(iter(trainer))


def host_arrays(run):
    """Those of the latest step. A later release may have more lagged settings, and format 1 has empty sums of info."""
    step = Checkpoints(run).steps()[0]
    files = [*run.glob(f"*/host-0-of-1.{step}.npz"), *run.glob("replay/host-0-of-1.npz")]
    arrays = {name: x for file in files for name, x in np.load(file).items()}
    unneeded = re.compile(r"\.clock\.settings\.|\.info_sums$|^batching\.(step|rounds)$")
    return {name: x for name, x in arrays.items() if not unneeded.search(name)}


@pytest.mark.parametrize("folder", sorted(HOME.glob("*/*/")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_it_goes_on_from_all_that_it_stored(folder, caplog):
    shutil.copytree(folder, "run")
    report = train_a_little(type(STORED_AGENTS[folder.name])(), "run")
    before, after = host_arrays(folder), host_arrays(Path("run"))
    assert report["step"] >= 200 and not caplog.text
    assert {name: x.shape for name, x in before.items()} == {name: x.shape for name, x in after.items()}
    np.testing.assert_array_equal(after["playing.unroll.envs.key"], before["playing.unroll.envs.key"])
    assert (after["playing.unroll.envs.steps"] > 1.5 * before["playing.unroll.envs.steps"]).all()
    assert folder.name == "impala" or report["replay_size"] > 1.5 * read_reports(folder)[-1]["replay_size"]
    assert not Path("run/replay/host-0-of-1.npz").exists()


def test_the_envs_of_format_1_are_not_paired_with_a_checkpoint_of_another_step(caplog):
    shutil.copytree(HOME / "1/impala", "run")
    np.savez(file := "run/replay/host-0-of-1.npz", **dict(np.load(file)) | {"older.step": np.int64(50)})
    with oribi.Trainer(oribi.Impala(), WALK, out="run", steps=400, **SMALL) as trainer:
        assert trainer.steps == 0 and "is from another step" in caplog.text


def test_lagged_settings_come_back_by_name_and_a_newer_one_takes_its_present_value():
    shutil.copytree(HOME / "2/impala", "run")
    (file,) = Path("run").glob("**/host*.npz")
    arrays = dict(np.load(file)) | {"older.0.clock.settings.discount": np.float32(0.75)}
    del arrays["older.0.clock.settings.trace_decay"]
    np.savez(file, **arrays)
    with oribi.Trainer(oribi.Impala(), WALK, out="run", steps=400, report_every=100, **SMALL) as trainer:
        lagged = trainer._loop.first_state().lagged[0].hparams.settings
    settings = dict(zip(lagged.names, lagged.values.tolist(), strict=True))
    trace_decay = RunFolder("run").read().agent["trace_decay"]
    assert (settings["discount"], settings["trace_decay"]) == (0.75, pytest.approx(trace_decay))


if __name__ == "__main__":
    os.chdir(HOME)  # so that the stored out is a relative path
    for name, agent in STORED_AGENTS.items():
        if not (out := Path(str(FORMAT_VERSION), name)).exists():
            train_a_little(agent, out, network=small_network(memory="gru"))
            tidy(out)

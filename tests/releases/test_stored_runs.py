"""Runs stored by any release open whole, act as they did, and resume."""

import json
import pkgutil
import shutil
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest

import oribi
from oribi.experiments.storage.saving.checkpoints import Checkpoints
from stored_runs import CASES, HOME, play
from toy_envs import Counter

RUN = Path("run")
FOLDERS = sorted(HOME.glob("*/*/"))


def test_every_format_has_every_kind_of_run():
    for version in HOME.iterdir():
        assert {folder.name for folder in version.glob("*/")} == set(CASES)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_acts_alike_and_resumes_from_its_whole_state(folder, caplog):
    shutil.copytree(folder, RUN)
    case = CASES[folder.name]
    expected = json.loads((folder.parent / "expected.json").read_text())[folder.name]
    np.testing.assert_allclose(play(oribi.load(RUN), case.env), expected, rtol=1e-4, atol=1e-6)

    settings = {"network": case.modules, "steps": 200, "out": RUN, "workers": 0, "devices": 1, "report_every": 1}
    with oribi.Trainer(type(case.agent)(), case.env, **settings) as resumed:
        stored = resumed.metrics[-1]
        assert resumed.steps == stored["step"] == 100
        np.testing.assert_allclose(play(resumed.policy, case.env), expected, rtol=1e-4, atol=1e-6)
        first, *_, last = resumed
    assert all(first.get(name, 0) >= stored.get(name, 0) for name in ("updates", "episodes", "replay_size"))
    assert last["step"] == 200 and last["updates"] > 1.7 * stored["updates"]
    assert not caplog.text
    before, after = (Checkpoints(run.resolve()).read_latest().arrays for run in (folder, RUN))
    assert {name: x.shape for name, x in before.items()} == {name: x.shape for name, x in after.items()}


def test_a_preset_does_not_switch_on_a_setting_that_is_newer_than_the_run():
    shutil.copytree(HOME / "1/impala", RUN)
    with oribi.Trainer(oribi.Impala(), Counter, steps=101, out=RUN, workers=0, devices=1):
        assert json.loads((RUN / "settings.json").read_text())["agent"]["max_update_size"] is None


def test_a_newer_format_is_refused():
    RUN.mkdir()
    RUN.joinpath("settings.json").write_text('{"format_version": 99}')
    with pytest.raises(oribi.OribiError, match=r"format 99.*Upgrade"):
        oribi.load(RUN)


@pytest.mark.parametrize("path", ["cells:Gru", "cells:Lstm", "convolution:Conv", "heads:Head", "torsos:Torso"])
def test_a_built_in_module_keeps_the_import_path_that_a_run_may_have_stored(path):
    assert issubclass(pkgutil.resolve_name(f"oribi.networks.{path}"), nn.Module)

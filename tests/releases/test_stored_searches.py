"""A search that a release stored and stopped opens, its runs act alike, and it goes on where it was.

The population of format 1 was stopped in its second stage: trial 0 had trained through it, and trial 2 had not begun.
"""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import oribi
from oribi.experiments import cli
from oribi.experiments.cli import sweep
from oribi.experiments.jobs import train_job
from oribi.experiments.storage.run_folder import read_reports
from stored_runs import Case, play
from toy_envs import Counter

FORMATS = sorted((Path(__file__).resolve().parent / "stored_searches").glob("*/"))


@pytest.mark.parametrize("home", FORMATS, ids=lambda path: path.name)
def test_its_runs_act_as_they_did(home):
    for run, expected in json.loads((home / "expected.json").read_text()).items():
        assert_allclose(play(oribi.load(home / run), Case(None, Counter, None)), expected, atol=1e-5)


@pytest.mark.parametrize("home", FORMATS, ids=lambda path: path.name)
def test_it_trains_only_what_is_left(home, monkeypatch):
    def run_all(jobs, at_a_time):
        for job in jobs:
            if not job.is_finished():
                trained.append(job.out)
                train_job(job)

    trained, root = [], Path(shutil.copytree(home / "population", "population"))
    monkeypatch.setattr(sweep, "run_all", run_all)
    assert cli.run(["search", str(home / "population.toml"), "--out", "population"]) == 0
    assert trained[0] == root / "trials/2/seed0" and [run.name for run in trained[1:]] == ["seed2"]
    before, after = (json.loads((each / "search.json").read_text())["trials"] for each in (home / "population", root))
    assert [trial["state"] for trial in after] == ["finished", "replaced", "finished"]
    assert [trial["scores"][:1] for trial in after] == [trial["scores"] for trial in before]
    stored, reports = read_reports(home / "population/trials/2/seed0"), read_reports(trained[0])
    assert reports[: len(stored)] == stored and reports[-1]["step"] == 96
    assert reports[-1]["setting/learning_rate"] == before[2]["changes"][-1][1]["learning_rate"]
    assert "its mean is" in (root / "search.md").read_text()

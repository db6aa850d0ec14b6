"""What a search's folder holds after an edit, a failure or a stop, and what a stranger's folder may decide."""

import csv
import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest

from oribi.experiments.search import run

FILE = """\
agents = ["ppo"]
envs = ["toy_envs:Counter"]
seeds = [0, 4]
steps = 1000
workers = 0
discount = 0.5

[vary]
learning_rate = { low = 1e-8, high = 1.0, log = true }
dense = [[8], [16]]

[search]
trials = 2
stages = 2
"""


def page():
    return Path("out/search.md").read_text()


def table():
    return list(csv.DictReader(Path("out/trials.csv").read_text().splitlines()))


@pytest.mark.parametrize(("old", "new"), [("discount = 0.5", ""), ("1e-8", "1e-4"), ("stages = 2", "stages = 4")])
def test_an_edit_before_the_first_score_gives_the_search_that_a_new_folder_would(pretence, old, new):
    _, expected = pretence.search(FILE.replace(old, new), "new")
    pretence.interrupt_at = len(pretence.jobs) + 3
    assert pretence.search(FILE)[0] == 130
    assert pretence.search(FILE.replace(old, new)) == (0, expected)
    for name in ("trials/0/seed0/metrics.jsonl", "best.toml"):
        assert Path("out", name).read_text() == Path("new", name).read_text()
    assert Path("out/trials.earlier-1/0/seed0/metrics.jsonl").exists()


def test_a_misspelt_metric_costs_no_training(pretence):
    assert pretence.search(FILE + 'metric = "return"')[0] == 1
    assert pretence.search(FILE)[0] == 0 and len(pretence.jobs) == 2 * 2 * 2 + 3


def test_fewer_trials_than_were_drawn_are_refused(pretence, capsys):
    _, trials = pretence.search(FILE)
    assert pretence.search(FILE.replace("trials = 2", "trials = 1")) == (2, trials)
    assert "Set trials = 2 or more" in capsys.readouterr().err


def test_runs_without_a_record_of_their_trials_are_refused(pretence, capsys):
    pretence.interrupt_at = 1
    pretence.search(FILE)
    for name in ("search.json", "search.md", "trials.csv"):
        Path("out", name).unlink()
    assert pretence.search(FILE)[0] == 2 and "trials is not part of a search" in capsys.readouterr().err


def test_the_results_follow_the_trials_when_a_longer_search_is_stopped(pretence):
    _, before = pretence.search(FILE)
    pretence.interrupt_at = len(pretence.jobs) + 4 * 2 * 2 + 1
    code, trials = pretence.search(FILE.replace("trials = 2", "trials = 7") + "prune = true")
    best = max(trials[:6], key=lambda trial: (len(trial["scores"]), trial["scores"][-1]))
    assert code == 130 and best not in before and "unfinished" in page()
    assert tomllib.loads(Path("out/best.toml").read_text())["learning_rate"] == best["values"]["learning_rate"]
    assert {int(row["trial"]): row["state"] for row in table()} == {each["number"]: each["state"] for each in trials}


@pytest.mark.parametrize("code", [1, 130])
def test_a_fresh_seed_that_fails_or_is_stopped_leaves_the_report_and_no_mean_of_the_others(pretence, capsys, code):
    if code == 1:
        pretence.fails = lambda rate, job: job.settings["seed"] == 7
    else:
        pretence.interrupt_at = 2 * 2 * 2 + 2
    assert pretence.search(FILE)[0] == code
    assert "1 of 3 failed or did not finish: seed 7" in page() and "with seed 6" in page()
    assert "its mean is" not in page() + capsys.readouterr().out
    assert len(table()) == 2 and Path("out/best.toml").exists() and "search.png" in page()
    pretence.fails = lambda rate, job: False
    assert pretence.search(FILE)[0] == 0 and "its mean is" in page()


def test_a_score_is_the_mean_of_all_seeds_and_a_trial_that_loses_one_fails(pretence):
    pretence.fails = lambda rate, job: job.out == Path("out/trials/1/seed0") and job.until == 1
    _, trials = pretence.search(FILE)
    for row in table():
        runs = [Path(f"out/trials/{row['trial']}/seed{seed}/metrics.jsonl").read_text().splitlines() for seed in (0, 4)]
        reports = [json.loads(lines[-1 if row["trial"] == "0" else 0]) for lines in runs]
        assert float(row["score"]) == pytest.approx(sum(each["episode_return"] for each in reports) / 2)
        assert int(row["step"]) == reports[0]["step"]
    assert [trial["state"] for trial in trials] == ["finished", "failed"] and "trials failed: 1." in page()


def test_a_figure_that_cannot_be_drawn_costs_nothing_else(pretence, monkeypatch):
    monkeypatch.setattr(run, "save_figure", lambda draw, path: 1 / 0)
    assert pretence.search(FILE)[0] == 0
    assert "could not be drawn" in page() and "its mean is" in page() and len(table()) == 2


def test_runs_that_are_gone_are_named_or_trained_again(pretence):
    pretence.search(FILE)
    assert "removed or changed" not in page()
    shutil.rmtree("out/trials/1/seed4")
    shutil.rmtree(pretence.jobs[-1].out / "checkpoints")
    assert pretence.search(FILE)[0] == 0
    assert "removed or changed after they were scored: 1." in page() and pretence.jobs[-1] == pretence.jobs[-2]


@pytest.mark.parametrize(
    "entry",
    [
        {"values": {"learning_rate": 0.1, "dense": [8], "wrappers": ["os:system"]}},
        {"values": {"learning_rate": 0.1, "dense": [9999]}},
        {"values": {"learning_rate": "0:1,5:2", "dense": [8]}},
        {"changes": [[0, {"learning_rate": 0.1, "dense": [8]}]]},
        {"number": "../../elsewhere"},
        {"number": 1},
        {"parent": "../../elsewhere"},
        {"seeds": [9]},
        {"state": "=1+1"},
        {"scores": []},
    ],
    ids=str,
)
def test_a_stored_trial_decides_nothing_that_the_file_does_not_allow(pretence, capsys, entry):
    pretence.search(FILE)
    record = json.loads(Path("out/search.json").read_text())
    record["trials"][0] |= entry
    Path("out/search.json").write_text(json.dumps(record))
    assert pretence.search(FILE)[0] == 2 and "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["search.md", "trials.csv", "best.toml", "search.png"])
def test_a_result_that_is_a_link_is_replaced_and_not_followed(pretence, monkeypatch, name):
    monkeypatch.setattr(run, "save_figure", lambda draw, path: path.write_text("picture"))
    pretence.search(FILE)
    Path("mine").write_text("mine")
    Path("out", name).unlink()
    Path("out", name).symlink_to("../mine")
    assert pretence.search(FILE)[0] == 0 and Path("mine").read_text() == "mine"


@pytest.mark.parametrize("name", ["trials", "trials/1", "winner"])
def test_no_run_trains_through_a_link(pretence, capsys, name):
    pretence.interrupt_at = 0
    pretence.search(FILE)
    Path("outside").mkdir()
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).symlink_to(Path("outside").resolve())
    assert pretence.search(FILE)[0] == 2
    assert "is a link" in capsys.readouterr().err and not os.listdir("outside")


def test_a_choice_stays_text_in_the_page_and_the_table(pretence):
    assert pretence.search(FILE.replace("dense = [[8], [16]]", 'wandb_project = ["=cmd|<b>"]'))[0] == 0
    assert r"=cmd\|\<b\>" in page() and table()[0]["wandb_project"] == "'=cmd|<b>"

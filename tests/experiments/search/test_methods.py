"""Populations, pruning, and which settings mattered."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import oribi
from oribi.experiments import cli
from oribi.experiments.cli import sweep
from oribi.experiments.cli.train import read_run
from oribi.experiments.jobs import train_job
from oribi.experiments.search import methods
from oribi.experiments.search.methods import Population
from oribi.experiments.search.trials import Trial, read_search
from oribi.experiments.storage.run_folder import read_reports
from support import ORIBI, command, wait_until

FILE = """\
agents = ["impala"]
envs = ["toy_envs:Sampler"]
steps = 96
num_envs = 4
unroll_length = 4
batch_size = 4
dense = [8]
separate_value = false
devices = 1
workers = 0

[vary]
learning_rate = { low = 1e-7, high = 1e-5, log = true }
discount = { low = 0.9, high = 1.0 }

[search]
method = "population"
factor = 2
"""
LARGE, TINY = FILE + "trials = 6\nstages = 10\nfresh_seeds = 0\n", FILE + "trials = 2\nstages = 3\nfresh_seeds = 1\n"


@pytest.fixture
def pretence(pretence, monkeypatch):
    monkeypatch.setattr(Population, "settings_to_repeat", lambda self, trial: {})  # It reads a real run's settings.
    return pretence


@pytest.mark.thorough
def test_a_population_climbs_out_of_its_range_and_beats_its_best_fixed_member(pretence):
    _, fixed = pretence.search(LARGE.replace('"population"\nfactor = 2', '"random"\nprune = false'), "fixed")
    code, trials = pretence.search(LARGE)
    assert code == 0 and [trial["values"] for trial in trials[:6]] == [trial["values"] for trial in fixed]
    last = [trial for trial in trials if trial["state"] == "finished"]
    assert len(last) == 6
    assert max(trial["scores"][-1] for trial in last) > max(trial["scores"][-1] for trial in fixed)
    changes = [values for trial in trials for _, values in trial["changes"]]
    assert max(values["learning_rate"] for values in changes) > 1e-5
    assert all(0.9 <= values["discount"] <= 1 for values in changes)


def test_it_resumes_to_the_same_members_and_replaces_those_that_fail(pretence, capsys):
    text = LARGE.replace("stages = 10", "stages = 4")
    pretence.fails = lambda rate, job: rate < 1e-6
    _, whole = pretence.search(text, "whole")
    states = [trial["state"] for trial in whole]
    assert "failed" in states and states.count("finished") == 6
    pretence.interrupt_at = len(pretence.jobs) + 9
    assert pretence.search(text)[0] == 130
    assert pretence.search(text) == (0, whole)
    assert pretence.search(text.replace("trials = 6", "trials = 7")) == (2, whole)
    assert "cannot change" in capsys.readouterr().err


def test_members_that_all_fail_are_listed_and_tried_again(pretence):
    text = LARGE.replace("stages = 10", "stages = 4")
    _, whole = pretence.search(text, "whole")
    pretence.fails = lambda rate, job: job.until == 0.75
    assert pretence.search(text)[0] == 1
    assert Path("out/trials.csv").read_text().count("failed") == 6 and not Path("out/best.toml").exists()
    pretence.fails = lambda rate, job: False
    assert pretence.search(text) == (0, whole)


def test_a_member_whose_run_is_gone_does_not_begin_again_with_its_later_settings(pretence, capsys):
    pretence.interrupt_at = 6 * 3
    _, trials = pretence.search(LARGE)
    member = next(trial for trial in trials if trial["state"] == "training" and trial["changes"])
    for run in Path("out/trials").iterdir():
        if int(run.name) in (member["number"], member["parent"]):
            shutil.rmtree(run)
    code, trials = pretence.search(LARGE)
    assert code == 0 and trials[member["number"]]["state"] == "failed"
    assert f"Trial {member['number']} cannot go on" in capsys.readouterr().err


def test_a_copy_takes_in_no_file_that_a_link_in_its_parent_points_to(pretence):
    pretence.interrupt_at = 5
    pretence.search(LARGE)
    Path("secret").write_text("mine")
    for run in Path("out/trials").glob("*/seed0"):
        (run / "notes").symlink_to(Path("secret").resolve())
    assert pretence.search(LARGE)[0] == 0
    notes = list(Path("out/trials").glob("*/seed0/notes"))
    assert len(notes) > 5 and all(each.is_symlink() for each in notes)


@pytest.mark.parametrize("line", ["prune = true", "trials_at_once = 2"])
def test_what_is_for_other_methods_is_refused(pretence, capsys, line):
    assert pretence.search(LARGE + line) == (2, [])
    assert "has no effect in a population" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_setting_that_is_read_only_at_the_start_is_refused_before_a_member_trains(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "run_all", lambda jobs, **_: train_job(jobs[0]))
    text = (
        TINY.replace("impala", "sac").replace("toy_envs:Sampler", "Pendulum-v1").replace("separate_value = false", "")
    )
    Path("tiny.toml").write_text(text.replace("discount =", "initial_temperature ="))
    assert cli.run(["search", "tiny.toml"]) == 2
    assert "initial_temperature cannot change" in capsys.readouterr().err
    assert not read_reports(Path("runs/tiny/trials/0/seed0"))


def test_a_copy_goes_on_from_its_parent_and_the_winners_schedules_are_what_it_trained_with(monkeypatch):
    monkeypatch.setattr(sweep, "run_all", lambda jobs, **_: [train_job(job) for job in jobs])
    Path("tiny.toml").write_text(TINY.replace("steps =", "seeds = [0, 1]\nsteps ="))
    assert cli.run(["search", "tiny.toml"]) == 0
    trials = json.loads(Path("runs/tiny/search.json").read_text())["trials"]
    reports = [read_reports(Path(f"runs/tiny/trials/{t['number']}/seed{t['seeds'][0]}")) for t in trials]
    copy = trials[2]
    copied_at = trials[copy["parent"]]["step"] // 3
    shared = [[each for each in reports[number] if each["step"] <= copied_at] for number in (2, copy["parent"])]
    assert shared[0] == shared[1] != []

    winner = max(trials, key=lambda trial: (len(trial["scores"]), trial["scores"][-1]))
    _, (agent, _, _) = read_run("train", ["impala", "--config", "runs/tiny/best.toml"])
    assert winner["changes"] and agent.anneal_learning_rate
    for report in reports[winner["number"]]:
        for name, first in winner["values"].items():  # A report shows what held up to its step.
            assert getattr(agent, name).at(report["step"] - 1) == report.get(f"setting/{name}", first)
    assert read_reports(Path(f"runs/tiny/winner/{winner['number']}/seed2"))[-1]["step"] == 96
    assert Path("runs/tiny/search.png").stat().st_size > 1000


@pytest.mark.thorough
def test_ctrl_c_stops_the_program_and_its_workers_and_the_same_command_finishes():
    Path("tiny.toml").write_text(TINY.replace("stages = 3", "stages = 2"))
    with subprocess.Popen([*ORIBI, "search", "tiny.toml"]) as process:
        wait_until(Path("runs/tiny/trials/0/seed0/metrics.jsonl").exists)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    done = command("search", "tiny.toml")
    assert done.returncode == 0 and "fresh seed" in done.stdout, done.stderr
    (fresh,) = Path("runs/tiny/winner").glob("*/seed1")
    assert oribi.load(fresh).act([0, 0]) in range(3)


TWO_SETTINGS = """\
agents = ["ppo"]
envs = ["toy_envs:Counter"]

[vary]
learning_rate = { low = 1e-8, high = 1.0, log = true }
dense = [[8], [16]]

[search]
"""


def search_of(text):
    Path("search.toml").write_text(text)
    return read_search("search.toml")


def trial(number, scores, state="finished", rate=1e-3, dense=8):
    return Trial(number, {"learning_rate": rate, "dense": [dense]}, [0], state, scores)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_trial_is_behind_if_it_is_worse_than_the_median_of_three_finished_ones(sign):
    search = search_of(TWO_SETTINGS + f"minimize = {str(sign < 0).lower()}")
    finished = [trial(number, [sign * score, 0.0]) for number, score in enumerate([1.0, 2.0, 30.0])]
    verdicts = [methods.is_behind(search, finished, trial(3, [sign * x], "training")) for x in (1.9, 2.0, 2.1)]
    assert verdicts == [True, False, False]
    assert not methods.is_behind(search, finished[:2], trial(3, [sign * -9.0], "training"))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_setting_that_decides_the_score_matters_most_and_ties_show_none(sign):
    search = search_of(TWO_SETTINGS + f"minimize = {str(sign < 0).lower()}")
    choices = list(enumerate((10.0**-power, dense) for power in range(8) for dense in (8, 16)))

    def importances(score):
        return methods.importances(search, [trial(n, [0.0, sign * score(*x)], "finished", *x) for n, x in choices])

    assert importances(lambda rate, dense: rate)["learning_rate"] > 0.95
    assert importances(lambda rate, dense: dense)["dense"] > 0.95
    assert importances(lambda rate, dense: 500.0) == {}

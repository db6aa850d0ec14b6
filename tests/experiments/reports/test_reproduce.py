"""`oribi reproduce`: the shipped experiments, the verdicts, and a user's own file."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from resolving import examined

import oribi
from oribi.experiments import cli
from oribi.experiments.cli import sweep
from oribi.experiments.jobs import train_job
from oribi.experiments.reports.published import Baseline
from oribi.experiments.reports.report import ReportSettings, comparisons_table, gather
from oribi.experiments.reproduce import read_experiment, read_publication, shipped_experiments
from oribi.experiments.resolve import check_idle_settings, resolve
from support import ROOT

OWN = """\
agents = ["a3c"]
envs = ["toy_envs:Counter"]
seeds = [0, 1]
steps = 200
num_envs = 2
unroll_length = 4
batch_size = 2
dense = [4]
workers = 0
devices = 1

[published]
agent = "Theirs"
source = "A notebook."
protocol = "Training returns."
cost = "Seconds."
departures = ["All of it."]
window = 50

[published.scores]
"toy_envs:Counter" = [[100, 5, 4, 6], [200, 3, 2, 4], [400, 9, 9, 9]]
"""


@pytest.mark.parametrize("name", shipped_experiments())
def test_a_shipped_experiment_resolves_and_runs_to_its_last_published_point(name):
    _, jobs, publication = read_experiment(name)
    given = jobs[0].config()
    source, spec = examined(jobs[0].env)
    assert check_idle_settings(given, resolve(given, None, source, spec), spec, {}, ()) == {}
    assert {job.env for job in jobs} == set(publication.scores)
    assert {points[-1][0] for points in publication.scores.values()} == {given.run.steps}
    assert publication.cost.startswith(("Measured", "Estimated"))


def test_the_list_gives_each_source_protocol_and_cost(capsys):
    assert cli.run(["reproduce"]) == 0
    listed = " ".join(capsys.readouterr().out.split())
    for name, path in shipped_experiments().items():
        publication = read_publication(path)
        assert all(fact in listed for fact in (f"{name}:", publication.source, publication.protocol, publication.cost))
    assert "ppo-acrobot: the final score of" in listed and "sac-halfcheetah-start: the learning curve of" in listed


def compared(points):
    findings = gather(ReportSettings(folders=["runs"]), {"X": [Baseline("A", "X", None, points, "")]})
    return [(one.step, one.score, one.published_step, one.verdict) for one in findings.comparisons[0]]


def test_the_mean_of_the_seeds_gets_a_verdict_at_each_point_that_all_have_reached(store):
    store(50, "A", until=70, kwargs={"size": 1}), store(150, "A", seed=1, until=90, kwargs={"size": 1})
    assert compared([(20, 30, 21, 40), (40, 45, 40, 50), (60, 50, 45, 59), (80, 80, 0, 100)]) == [
        (20, 20, 20, "below"),
        (40, 40, 40, "within"),
        (60, 60, 60, "above"),
    ]


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(70, 70, 0, 100)], [(70, 70, 70, None)]),  # only a final score
        ([(50, 50), (70, 70)], [(50, 50, 50, None), (70, 70, 70, None)]),  # no spread
        ([(80, 70, 0, 100), (90, 70, 0, 100)], [(70, 70, 80, None)]),  # not reached
    ],
)
def test_there_is_a_gap_but_no_verdict_without_a_published_spread_along_the_way(store, points, expected):
    store(100, "A", until=70)
    assert compared(points) == expected


@pytest.mark.parametrize(("step", "ending"), [(70, "| 75 | -5 |"), (80, "| 75 at 80 steps |")])
def test_a_gap_is_shown_only_between_scores_at_the_same_step(store, step, ending):
    store(100, "A", until=70)
    findings = gather(ReportSettings(folders=["runs"]), {"X": [Baseline("A", "X", None, [(step, 75)], "")]})
    assert comparisons_table(findings).markdown().endswith(ending)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("[published", "[paper", r"no table \[published\]"),
        ("source =", "sorce =", "Did you mean"),
        ('cost = "Seconds."\n', "", "cost"),
        ("[100, 5, 4, 6]", "[100, 5]", r"all as \[step, mean, low, high\]"),
        ("[100, 5, 4, 6]", "[300, 5, 4, 6]", "rising order"),
        ("[100, 5, 4, 6]", "[100, 4, 5, 6]", "not between its low and its high"),
        ("[100, 5, 4, 6]", "[100, nan, 4, 6]", "finite"),
        ('"toy_envs:Counter" =', "Pong-v5 =", "no scores for toy_envs:Counter"),
        ("window = 50", 'metric = "evaluation_return"', "set evaluate_every"),
        ("window = 50", 'window = 50\nmetric = "evaluation_return"', "window is of training episodes"),
    ],
)
def test_a_bad_file_is_refused_before_training(before, after, message):
    Path("own.toml").write_text(OWN.replace(before, after))
    with pytest.raises(oribi.OribiError, match=f"own.toml: .*({message})"):
        read_experiment("own.toml")


def test_a_misspelt_name_and_a_folder_without_runs_are_refused(capsys):
    assert cli.run(["reproduce", "ppo-acrobat"]) == 2 and "ppo-acrobot" in capsys.readouterr().err
    assert cli.run(["reproduce", "ppo-acrobot", "--no-train"]) == 2 and "holds no run" in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.thorough
def test_a_stopped_experiment_is_compared_as_far_as_it_came_and_then_resumed(monkeypatch, capsys, without_figures):
    def train_until(share):
        def run_all(jobs, at_a_time):
            for job in jobs:
                train_job(dataclasses.replace(job, until=share))

        monkeypatch.setattr(sweep, "run_all", run_all)

    Path("own.toml").write_text(OWN)
    train_until(0.6)
    assert cli.run(["reproduce", "own.toml", "--seeds", "0"]) == 0
    assert "| 1 | 100 | 3 | Theirs | 5 (4 to 6) | -2 | below the spread; within it at 0 of 1" in capsys.readouterr().out

    train_until(None)
    assert cli.run(["reproduce", "own.toml", "--seeds", "0"]) == 0
    [record] = Path("runs/own").rglob("settings.json")
    first, second = json.loads(record.read_text())["starts"]
    assert first["step"] == 0 and second["step"] >= 120

    capsys.readouterr()
    shutil.copytree(ROOT / "tests/releases/stored_runs/1/ppo", "runs/own/another")
    assert cli.run(["reproduce", "own.toml", "--no-train"]) == 0
    table = capsys.readouterr().out
    assert table.endswith("| 1 | 200 | 3 | Theirs | 3 (2 to 4) | 0 | within the spread; within it at 1 of 2 points |\n")
    page = Path("runs/own/report/report.md").read_text()
    assert table in page and "A notebook." in page and "All of it." in page and "PPO" not in page

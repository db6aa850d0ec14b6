"""Search files, and the trials that are drawn from them."""

import math
import re
import statistics
import sys
from pathlib import Path

import pytest

from oribi.experiments.cli.train import read_run
from oribi.experiments.search.trials import read_search

FILE = """\
agents = ["ppo"]
envs = ["toy_envs:Counter"]
seeds = [0, 4]
steps = 1000
workers = 0
max_gradient_norm = "none"

[vary]
learning_rate = { low = 1e-8, high = 1.0, log = true }
epochs = { low = 1, high = 10 }
dense = [[8], [16, 16]]

[search]
trials = 24
stages = 2
"""


def misses(trials):
    return [abs(3 + math.log10(trial["values"]["learning_rate"])) for trial in trials]


def test_a_search_closes_in_prunes_and_scores_its_winner_on_fresh_seeds(pretence, capsys):
    _, at_random = pretence.search(FILE + 'method = "random"', "random")
    pretence.jobs.clear()
    code, trials = pretence.search(FILE)
    assert code == 0 and len(trials) == 24 and trials[:4] == at_random[:4]
    assert statistics.fmean(misses(trials[8:])) < statistics.fmean(misses(at_random[8:]))
    pruned, finished = ([trial for trial in trials if trial["state"] == state] for state in ("pruned", "finished"))
    assert len(pruned) > 3 and len(pretence.jobs) == 2 * (len(pruned) + 2 * len(finished)) + 3
    assert all(type(trial["values"]["epochs"]) is int for trial in trials)

    best = trials[misses(trials).index(min(misses(trials)))]
    fresh = [f"out/winner/{best['number']}/seed{seed}" for seed in (5, 6, 7)]
    assert [str(job.out) for job in pretence.jobs[-3:]] == fresh
    assert f"fresh seed(s) its mean is {best['scores'][-1] - 2 + 6:,.0f} (" in capsys.readouterr().out
    env, (agent, network, run) = read_run("train", ["ppo", "--config", "out/best.toml"])
    found = {"learning_rate": agent.learning_rate, "epochs": agent.epochs, "dense": list(network.dense)}
    assert (found, env, run.steps, agent.max_gradient_norm) == (best["values"], "toy_envs:Counter", 1000, None)

    shares = dict(re.findall(r"^\| (\w+) \| (\d+)% \|", Path("out/search.md").read_text(), re.MULTILINE))
    assert next(iter(shares)) == "learning_rate" and set(shares) == set(found)
    assert len(Path("out/trials.csv").read_text().splitlines()) == 25


SHORT = FILE.replace("trials = 24", "trials = 6\ntrials_at_once = 3")


def test_the_same_command_goes_on_to_the_same_trials_and_trains_nothing_twice(pretence):
    _, whole = pretence.search(SHORT, "whole")
    count, pretence.interrupt_at = len(pretence.jobs), len(pretence.jobs) + 15
    assert pretence.search(SHORT)[0] == 130
    assert pretence.search(SHORT) == pretence.search(SHORT) == (0, whole)
    assert len(pretence.jobs) == 2 * count
    _, longer = pretence.search(SHORT.replace("trials = 6", "trials = 7"))
    assert longer[:6] == whole and len(longer) == 7


def test_a_changed_file_is_refused_once_there_are_scores(pretence, capsys):
    assert pretence.search(SHORT + 'metric = "episode_retrun"')[0] == 1
    assert "Did you mean 'episode_return'?" in capsys.readouterr().err
    code, trials = pretence.search(SHORT)
    assert code == 0
    assert pretence.search(SHORT.replace("high = 10", "high = 20")) == (2, trials)
    assert "holds a search with other vary.epochs" in capsys.readouterr().err


def test_failed_trials_do_not_stop_the_search_and_are_tried_again(pretence):
    text = SHORT + 'method = "random"\nprune = false\nminimize = true'
    pretence.fails = lambda rate, job: rate < 1e-3
    code, trials = pretence.search(text)
    states = [trial["state"] for trial in trials]
    assert code == 0 and set(states) == {"failed", "finished"}
    assert [state == "failed" for state in states] == [trial["values"]["learning_rate"] < 1e-3 for trial in trials]
    pretence.fails = lambda rate, job: False
    _, trials = pretence.search(text)
    assert {trial["state"] for trial in trials} == {"finished"}
    worst = trials[misses(trials).index(max(misses(trials)))]
    assert f"Trial {worst['number']} won" in Path("out/search.md").read_text()


def test_values_that_do_not_go_together_fail_their_trial_alone(pretence):
    limits = 'torso = ["auto", "mlp"]\nconvolutions = [[[8, 3, 1]], "none"]\n[search]'
    on_pictures = SHORT.replace("toy_envs:Counter", "stored_runs:Stripes")
    code, trials = pretence.search(on_pictures.replace("[search]", limits).replace("trials = 6", "trials = 9"))
    clash = [trial["values"]["torso"] == "mlp" and trial["values"]["convolutions"] != "none" for trial in trials]
    assert code == 0 and any(clash) and clash == [trial["state"] == "failed" for trial in trials]


def test_a_file_as_users_save_it_reads_the_same():
    typed = FILE.replace("steps = 1000", "steps = 1e3").replace("high = 10 ", "high = 1e1 ").replace("1.0,", "1,")
    typed = typed.replace("learning_rate", "learning-rate").replace("trials = 24", "trials = 2.4e1")
    Path("clean.toml").write_text(FILE)
    Path("typed.toml").write_bytes(typed.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_search("typed.toml").definition() == read_search("clean.toml").definition()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("low = 1e-8", "low = 0", "learning_rate: its range: with log = true, low should be above 0"),
        ("low = 1,", "low = 11,", "low should be below high"),
        ("low = 1,", "low = 1.5,", "epochs: its range: low=1.5 is not valid"),
        ("low = 1,", "low = 0,", "epochs=0 is not valid"),
        ("low = 1,", "lwo = 1,", "Did you mean 'low'"),
        ("[[8], [16, 16]]", "{ low = 8, high = 16 }", "dense is not a number"),
        ("[[8], [16, 16]]", "8", "takes a list or a range"),
        ("epochs =", "epoch =", "Did you mean 'epochs'"),
        ("epochs =", "seed =", "Write seeds = [...]"),
        ("epochs =", "max_gradient_norm =", "both set and varied"),
        ("steps = 1000", "hold_preset = true", "belongs in a sweep"),
        ('["ppo"]', '["ppo", "impala"]', "one agent and one env"),
        ("[0, 4]", "[4, 4]", "listed twice"),
        ("trials", "trails", "Did you mean 'trials'"),
        ("stages = 2", 'method = "population"', "A population cannot vary dense"),
        ("epochs =", "memory_size =", "memory_size has no effect without a built-in memory"),
        ("stages = 2", "factor = 2", "factor has no effect without a population"),
        ("steps = 1000", "steps = 1000\nreport_every = 501", "Lower report_every to 500"),
    ],
)
def test_a_faulty_file_is_refused_before_anything_is_written(pretence, capsys, old, new, cause):
    assert pretence.search(FILE.replace(old, new)) == (2, [])
    assert cause in capsys.readouterr().err and not Path("out").exists()


def test_a_missing_extra_and_a_folder_of_the_users_are_refused(pretence, capsys, monkeypatch):
    Path("best.toml").write_text("mine")
    assert pretence.search(FILE, out=".")[0] == 2
    assert "would be replaced" in capsys.readouterr().err and Path("best.toml").read_text() == "mine"
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert pretence.search(FILE)[0] == 2
    assert "pip install '.[search]'" in capsys.readouterr().err

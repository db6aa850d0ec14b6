"""What is pooled, what is kept apart, and what a reader is told."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import oribi
from support import ROOT


def columns(table, *names, **choices):
    return [tuple(row[name] for name in names) for row in oribi.report("runs", **choices)[table]]


def notes(**choices):
    return "\n".join(row["note"] for row in oribi.report("runs", **choices)["notes"])


def start(step=0, steps=100, learning_rate=0.1, **facts):
    return {"step": step, "steps": steps, "learning_rate": learning_rate, **facts}


def test_methods_are_compared_only_on_the_same_tasks(store):
    for algorithm, envs in (("impala", "ABC"), ("ppo", "AB"), ("a3c", "AB")):
        for env in envs:
            store(5 if algorithm == "a3c" else 10, env, algorithm=algorithm)
    assert columns("aggregates", "tasks", "method", "median") == [
        ("A; B", "A3C", 0.5),
        ("A; B", "PPO", 1),
        ("A; B; C", "IMPALA", 1),
    ]
    assert columns("improvements", "method", "rival", "tasks", "probability") == [
        ("IMPALA", "A3C", 2, 1),
        ("PPO", "A3C", 2, 1),
        ("IMPALA", "PPO", 2, 0.5),
    ]
    for method, threshold, share in columns("profiles", "method", "threshold", "share_above"):
        assert share == (threshold < (0.5 if method == "A3C" else 1))


@pytest.mark.parametrize("other_budget", [100, 1000])
def test_the_aggregate_curve_follows_training_and_ends_at_the_aggregate(store, other_budget):
    for seed, score in enumerate((2, 4, 6, 10)):
        store(score, "A", seed), store(10 * score, "B", seed, steps=other_budget)
    shares, steps, means = zip(*columns("aggregate_curves", "share", "step", "interquartile_mean"), strict=True)
    assert means == pytest.approx(0.5 * np.array(shares)) and (shares[0], shares[-1]) == (0, 1)
    assert steps[-1] == (100 if other_budget == 100 else None)
    assert columns("aggregates", "interquartile_mean") == [(pytest.approx(0.5),)]
    assert columns("curves", "step", "score", only="env=A") == [
        (n, pytest.approx(0.055 * n)) for n in range(0, 101, 10)
    ]


def test_settings_that_differ_name_the_methods_and_a_copy_counts_once(store):
    for rate, env, seed in ((0.1, "A", 0), (0.1, "A", 1), (0.2, "A", 0), (0.1, "B", 0)):
        folder = store(seed, env, seed, learning_rate=rate, discount={"A": 0.9, "B": 0.5}[env])
    shutil.copytree(folder, "runs/copy")
    assert columns("scores", "task", "method", "seeds") == [
        ("A", "IMPALA learning_rate=0.1", 2),
        ("A", "IMPALA learning_rate=0.2", 1),
        ("B", "IMPALA learning_rate=0.1", 1),
    ]
    assert "same settings and seed" in notes()


def test_a_setting_that_tells_one_algorithms_runs_apart_does_not_name_anothers(store):
    store(1, learning_rate=0.1), store(1, learning_rate=0.2), store(1, algorithm="ppo", learning_rate=0.1)
    assert columns("scores", "method") == [("IMPALA learning_rate=0.1",), ("IMPALA learning_rate=0.2",), ("PPO",)]


def test_what_the_preset_changed_beside_the_varied_setting_is_listed_and_marked(store, without_figures):
    for length, discount in ((4, 0.997), (8, 0.99)):
        store(1, unroll_length=length, discount=discount, extra={"given": ["unroll_length"]})
    assert columns("differences", "setting", "method", "value", "source", out="out") == [
        ("discount", "IMPALA unroll_length=4", "0.997", "preset"),
        ("discount", "IMPALA unroll_length=8", "0.99", "preset"),
        ("unroll_length", "IMPALA unroll_length=4", "4", "user"),
        ("unroll_length", "IMPALA unroll_length=8", "8", "user"),
    ]
    page = Path("out/report.md").read_text()
    assert "| discount | 0.997 (preset) | 0.99 (preset) |\n| unroll_length | 4 | 8 |" in page
    assert "also differ in discount, which the preset chose" in page


def test_unfinished_seeds_are_compared_at_one_step_and_do_not_drag_finished_ones_down(store):
    store(100, seed=0, until=40), store(200, seed=1, until=70)
    assert columns("scores", "seeds", "unfinished_seeds", "step", "score") == [(2, 2, 40, 60)]
    store(300, seed=2)
    assert columns("scores", "seeds", "unfinished_seeds", "step", "score") == [(1, 2, 100, 300)]


def test_a_seed_whose_schedule_was_broken_is_not_pooled_with_the_others(store):
    histories = [
        [],
        [start(), start(50)],
        [start(steps=10, learning_rate=0.5), start()],  # It began anew.
        [start(steps=50), start(50)],
        [start(steps=50), start(50), start(70)],
        [start(learning_rate=0.5), start(50)],
    ]
    for seed, starts in enumerate(histories):
        store(seed, seed=seed, extra={"starts": starts})
    assert columns("scores", "method", "seeds", "score") == [
        ("IMPALA", 3, 1),
        ("IMPALA (extended from 50 steps)", 2, 3.5),
        ("IMPALA (learning rate 0.5 then 0.1)", 1, 5),
    ]
    assert "3 run(s) were steered, or changed their steps or learning rate" in notes()


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"versions": {"jax": "0.11"}}, "The version of jax differs"),
        ({"code": {"agent": "bb"}}, "The agent code of Impala differs"),
        ({"code": {"env": "bb"}}, "The env code of CartPole-v1 differs"),
        ({"versions": {"jax": "0.10", "flax": "1"}, "code": {"agent": None}}, None),
    ],
)
@pytest.mark.parametrize("in_one_run", [False, True])
def test_code_or_versions_that_differ_warn(store, caplog, facts, message, in_one_run):
    usual = start(versions={"jax": "0.10"}, code={"agent": "aa", "env": "aa"})
    for seed, starts in enumerate([[usual, start(50, **facts)]] if in_one_run else [[usual], [start(**facts)]]):
        store(1, seed=seed, extra={"starts": starts})
    assert len(columns("scores", "method")) == 1
    assert message in caplog.text if message else caplog.text == ""


def test_stored_evaluations_are_scores_unless_training_has_gone_on(store):
    def evaluated(seed, step, mean, **changes):
        stored = {"step": step, "checkpoint": "latest", "mean": mean, "capped": 0, "settings": {"seed": seed}}
        (store(0, seed=seed) / "evaluation.json").write_text(json.dumps(stored | changes))

    def score():
        return columns("scores", "seeds", "unfinished_seeds", "score", metric="stored_evaluation")

    evaluated(0, 100, 10), evaluated(1, 100, 20), evaluated(2, 50, 999)
    assert score() == [(2, 1, 15)] and notes(metric="stored_evaluation") == ""
    evaluated(3, 30, 60, checkpoint="best", capped=2), evaluated(4, 100, "high"), store(0, seed=5)
    assert score() == [(3, 1, 30)]
    said = notes(metric="stored_evaluation")
    for part in ("evaluation differs", "stopped at max_steps", "runs/4 is left out", "1 run(s) have not reported"):
        assert part in said


@pytest.mark.parametrize(
    ("choices", "kept"),
    [
        ({"only": "env=po*"}, "01"),
        ({"only": ["env=Pong", "env=Qbert", "agent=ppo"]}, "2"),
        ({"only": "learning-rate=1e-1", "exclude": "seed=1"}, "0"),
        ({"exclude": ["agent=PPO", "clip_rewards=true"]}, "0"),
        ({"only": ["head=none", "dense=[8]"]}, "012"),
    ],
)
def test_filters_choose_runs(store, choices, kept):
    store(1, "Pong", learning_rate=0.1), store(1, "Pong", 1, learning_rate=0.1, clip_rewards=True)
    store(1, "Qbert", algorithm="ppo")
    assert "".join(sorted(Path(folder).name for (folder,) in columns("runs", "folder", **choices))) == kept


def test_labels_rename_and_join_methods_across_tasks(store):
    store(1, "A"), store(1, "B", algorithm="ppo")
    labels = {"IMPALA": "best", "PPO": "best", "A": "first"}
    assert columns("aggregates", "tasks", "method", labels=labels) == [("first; B", "best")]
    store(1, "A", algorithm="ppo")
    for clashing in (labels, {"A": "B"}):
        with pytest.raises(oribi.OribiError, match="would be labelled"):
            oribi.report("runs", labels=clashing)


def test_runs_of_every_stored_format_are_reported():
    stored = ROOT / "tests/releases/stored_runs"
    tables = oribi.report(stored)
    assert len(tables["runs"]) == len(list(stored.glob("*/*/")))
    counting = {row["method"]: row["score"] for row in tables["scores"] if row["task"] == "toy_envs:Counter"}
    assert counting == dict.fromkeys(("A3C", "IMPALA", "PPO", "R2D2", "SlowQ"), 3)

"""Reports of what `oribi eval` stored."""

import json

import pytest

import oribi
from oribi.experiments.evaluation import last_logged


def evaluate(folder, mean, step=100, checkpoint="latest", is_old=False, **settings):
    stored = {"step": step, "checkpoint": checkpoint, "mean": mean, "settings": {"greedy": False} | settings}
    stored |= {} if is_old else {"last_report": last_logged(folder)}
    (folder / "evaluation.json").write_text(json.dumps(stored))
    return folder


def scores(*names):
    rows = oribi.report("runs", metric="stored_evaluation")["scores"]
    return [tuple(row[name] for name in names) for row in rows]


def test_evaluations_that_were_made_in_different_ways_are_different_methods(store):
    ways = [{}, {"episodes": 5, "seed": 3}, {"greedy": True}, {"checkpoint": "best", "step": 30}, {"max_steps": 9}]
    for seed, way in enumerate([*ways, {"checkpoint": 40, "step": 40}]):
        evaluate(store(0, seed=seed), seed, **{"max_steps": 50} | way)
    assert scores("method", "seeds", "unfinished_seeds", "step", "score") == [
        ("IMPALA checkpoint=40 greedy=false max_steps=50", 1, 1, 40, 5),
        ("IMPALA checkpoint=best greedy=false max_steps=50", 1, 0, 100, 3),
        ("IMPALA checkpoint=latest greedy=false max_steps=50", 2, 0, 100, 0.5),
        ("IMPALA checkpoint=latest greedy=false max_steps=9", 1, 0, 100, 4),
        ("IMPALA checkpoint=latest greedy=true max_steps=50", 1, 0, 100, 2),
    ]


def test_the_best_checkpoint_is_named_even_if_all_runs_have_it(store):
    evaluate(store(0, seed=0), 1, 30, "best"), evaluate(store(0, seed=1), 3, 80, "best")
    assert scores("method", "seeds", "score") == [("IMPALA checkpoint=best", 2, 2)]


def test_checkpoints_of_different_steps_are_not_averaged(store):
    evaluate(store(0, seed=0, until=30), 1, 30), evaluate(store(0, seed=1, until=80), 3, 80)
    assert scores("seeds", "step", "score") == [(1, 80, 3)]


@pytest.mark.parametrize("checkpoint", ["latest", "best", 50])
@pytest.mark.parametrize("reports", [[(50, 5.0), (100, 9.0)], [(50, 4.7)]], ids=["trained on", "begun anew"])
def test_a_stale_evaluation_is_left_out_until_it_is_made_again(store, checkpoint, reports):
    folder = evaluate(store(0, until=50), 1, 50, checkpoint)
    assert scores("score") == [(1,)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": n, "seconds": t}) + "\n" for n, t in reports))
    with pytest.raises(oribi.OribiError, match=r"has trained since\. Run oribi eval again"):
        scores("score")
    evaluate(folder, 2, 50, checkpoint)
    assert scores("score") == [(2,)]


def test_an_older_releases_evaluation_is_checked_against_the_run(store, caplog):
    evaluate(store(0, seed=0), 1, is_old=True), evaluate(store(0, seed=1), 99, 50, is_old=True)
    for seed, step in ((2, 70), (3, 40)):
        folder = evaluate(store(0, seed=seed), step, step, "best", is_old=True)
        (folder / "checkpoints/70").mkdir(parents=True)
        (folder / "checkpoints/70/progress.json").write_text('{"step": 70, "score": 1}')
    evaluate(store(0, seed=4), "high"), store(0, seed=5)
    assert scores("seeds", "score") == [(1, 70), (1, 1)]
    for part in ("runs/1 is left out", "runs/3 is left out", "runs/4 is left out", "1 run(s) have not reported"):
        assert part in caplog.text

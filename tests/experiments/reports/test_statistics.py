"""The estimators agree with SciPy's, and are applied to the right runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import oribi
from oribi.experiments.reports import statistics
from oribi.experiments.reports.results import read_results


@pytest.mark.parametrize("seed", range(5))
def test_aggregates_agree_with_scipy_and_weigh_tasks_alike(seed):
    scores = np.random.default_rng(seed).lognormal(size=(8, 3))
    assert statistics.interquartile_mean(list(scores)) == pytest.approx(scipy.stats.trim_mean(scores.ravel(), 0.25))
    assert statistics.median(list(scores)) == pytest.approx(np.median(scores.mean(1)))
    more_seeds = [np.tile(scores[0], 3), *scores[1:]]
    assert statistics.interquartile_mean(more_seeds) == pytest.approx(statistics.interquartile_mean(list(scores)))
    shares = [share.value for share in statistics.profile(more_seeds, np.array([0.5, scores[2, 1]]))]
    assert shares == pytest.approx([(scores > 0.5).mean(), (scores > scores[2, 1]).mean()])


def test_intervals_resample_seeds_and_never_tasks():
    constant = [np.full(3, x) for x in (1.0, 5.0, 90.0)]
    assert statistics.estimate(statistics.median, constant) == (5, 5, 5)
    assert statistics.profile(constant, np.array([5.0]))[0] == pytest.approx([1 / 3] * 3)
    assert statistics.probability_of_improvement(constant, constant[::-1]) == pytest.approx([0.5] * 3)
    assert statistics.estimate(statistics.median, [np.ones(1), np.zeros(1)]) == (0.5, None, None)
    assert statistics.probability_of_improvement([np.ones(1)], [np.zeros(1)]) == (1, None, None)
    assert statistics.probability_of_improvement([np.ones(1)], [np.array([0, 2])]) == (0.5, None, None)
    scores = np.random.default_rng(0).normal(size=(4, 50))
    _, low, high = statistics.estimate(statistics.mean, list(scores + 100 * np.arange(4)[:, None]))
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(scores.var(1).mean() / 200), rel=0.1)
    low, high = statistics.band(scores.T)
    assert high - low == pytest.approx(2 * 1.96 * scores.std(1) / np.sqrt(50), rel=0.1)


def test_the_probability_of_improvement_is_mann_and_whitneys_with_any_numbers_of_seeds():
    rng = np.random.default_rng(0)
    ours, theirs = ([rng.integers(4, size=seeds).astype(float) for seeds in sizes] for sizes in ((3, 7), (5, 2)))
    by_task = [scipy.stats.mannwhitneyu(a, b).statistic / (len(a) * len(b)) for a, b in zip(ours, theirs, strict=True)]
    assert statistics.probability_of_improvement(ours, theirs).value == pytest.approx(np.mean(by_task))


@pytest.mark.parametrize("name", ["interquartile_mean", "median"])
def test_intervals_agree_with_scipys_bootstrap(name):
    def plain(*tasks, axis):
        if name == "median":
            return np.median([task.mean(axis) for task in tasks], axis=0)
        return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    scores = list(np.random.default_rng(0).normal(size=(4, 12)))
    low, high = scipy.stats.bootstrap(scores, plain, method="percentile", rng=1).confidence_interval
    assert statistics.estimate(getattr(statistics, name), scores)[1:] == pytest.approx([low, high], abs=0.03)


def columns(table, *names, **choices):
    return [tuple(row[name] for name in names) for row in oribi.report("runs", **choices)[table]]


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


def test_an_unfinished_method_meets_its_rival_at_the_same_step(store):
    store(200, until=30), store(100, algorithm="ppo")
    assert columns("improvements", "method", "finished", "probability") == [("IMPALA", False, 1)]


def test_pools_of_different_tasks_have_different_titles(store):
    for algorithm, envs in (("impala", "AB"), ("ppo", "AC")):
        for env in envs:
            store(1, env, algorithm=algorithm)
    assert len(set(columns("aggregates", "pool"))) == 2


def test_the_time_axis_averages_seeds_at_one_time(store):
    store(100, seed=0)
    slow = store(300, seed=1) / "metrics.jsonl"
    lines = [json.loads(line) for line in slow.read_text().splitlines()[:-1]]
    slow.write_text("".join(json.dumps(line | {"seconds": 2 * line["seconds"]}) + "\n" for line in lines))
    seconds, means, _, _ = statistics.mean_curve(read_results([Path("runs")], "episode_return")[0], "seconds")
    assert seconds[-1] == 20 and means == pytest.approx((np.minimum(10 * seconds, 100) + 15 * seconds) / 2)
    assert columns("scores", "seconds") == [(15,)]

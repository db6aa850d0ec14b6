import numpy as np
import pytest
import scipy.stats

from oribi.experiments.reports import statistics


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

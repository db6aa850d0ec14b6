"""SAC's soft returns and the quantile loss, against naive definitions."""

import itertools

import numpy as np
import pytest

from oribi.agents import losses

T, B, ACTIONS, K = 6, 4, 3, 5


def transitions(rng):
    discounts = np.where(rng.random((T, B)) < 0.2, 0.0, 0.9)
    return rng.normal(size=(T, B)), discounts, rng.random((T, B)) > 0.2


def horizon(valid, t, b, n):
    """The transitions that the return from t covers."""
    return list(itertools.takewhile(lambda u: valid[u, b], range(t, min(t + n, T))))


@pytest.mark.parametrize(("seed", "n"), [(0, 1), (1, 3), (2, 3)])
def test_soft_returns_sum_rewards_and_later_entropies(seed, n):
    rng = np.random.default_rng(seed)
    (rewards, discounts, valid), (q, log_probs) = transitions(rng), rng.normal(size=(2, T, B))
    found = losses.soft_returns(q, log_probs, rewards, discounts, temperature=0.3, n=n, valid=valid)
    for t, b in zip(*np.nonzero(valid), strict=True):
        total, weight = 0.0, 1.0
        for u in horizon(valid, t, b, n):
            total += weight * rewards[u, b]
            weight *= discounts[u, b]
            total -= weight * 0.3 * log_probs[u, b]
        assert found[t, b] == pytest.approx(total + weight * q[u, b], abs=1e-5)


def h(x):
    return np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + 1e-3 * x


@pytest.mark.parametrize(("n", "double", "rescale"), [(1, True, False), (3, False, True), (2, True, True)])
def test_the_quantile_loss_is_the_mean_pinball_loss_over_all_pairs(n, double, rescale):
    rng, scale = np.random.default_rng(n), h if rescale else np.asarray
    (rewards, discounts, valid), actions = transitions(rng), rng.integers(ACTIONS, size=(T, B))
    online, target = 5 * rng.normal(size=(2, T + 1, B, ACTIONS, K))
    options = {"valid": valid, "n": n, "double": double, "rescale": rescale}
    found = losses.quantile_loss(scale(online), scale(target), actions, rewards, discounts, **options)
    assert not found.total[~valid].any()
    for t, b in zip(*np.nonzero(valid), strict=True):
        end = horizon(valid, t, b, n)[-1] + 1
        returns = target[end, b, (online if double else target)[end, b].mean(-1).argmax()]
        for u in reversed(range(t, end)):
            returns = rewards[u, b] + discounts[u, b] * returns
        pinball = []
        for k, sample in itertools.product(range(K), scale(returns)):
            level, error = (k + 0.5) / K, sample - scale(online[t, b, actions[t, b], k])
            pinball.append(level * error if error > 0 else (level - 1) * error)
        assert found.total[t, b] == pytest.approx(np.mean(pinball), rel=1e-4)

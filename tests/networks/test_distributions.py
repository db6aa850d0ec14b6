"""Action distributions against SciPy and against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from oribi.envs.spaces import describe_spaces
from oribi.networks.distributions import ActionDistribution, SquashedDistribution
from toy_envs import UNIT


def test_a_mixed_distribution_agrees_with_scipy_and_with_its_own_samples():
    spec = describe_spaces(UNIT, spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])]), {})
    outputs, mask = np.array([0.0, 1, 0.5, 9, -0.5, 0.3, -1], np.float32), np.array([1, 1, 1, 0, 1], bool)

    @jax.jit
    def measure(outputs, mask):
        policy = ActionDistribution(spec, outputs, mask)
        actions = policy.sample(jax.random.key(0))
        return actions, policy.log_prob(actions), policy.entropy(), policy.mode()

    actions, log_probs, entropy, mode = jax.device_get(measure(*(np.tile(x, (20_000, 1)) for x in (outputs, mask))))
    first, second, gaussian = softmax([0, 1]), softmax([0.5, -np.inf, -0.5]), stats.norm(0.3, np.exp(-1))
    chosen = actions[:, :2].astype(int).T
    assert_allclose(np.bincount(chosen[0] * 3 + chosen[1]) / 20_000, np.outer(first, second).ravel(), atol=0.01)
    assert stats.kstest(actions[:, 2], gaussian.cdf).pvalue > 0.01
    expected = np.log(first[chosen[0]] * second[chosen[1]]) + gaussian.logpdf(actions[:, 2])
    assert_allclose(log_probs, expected, atol=1e-4)
    assert_allclose(entropy, stats.entropy(first) + stats.entropy(second) + gaussian.entropy(), rtol=1e-5)
    assert_allclose(mode[0], [1, 0, 0.3])


@pytest.mark.parametrize(("log_std", "edge"), [(-9.0, -5.0), (4.0, 2.0)])
def test_a_log_std_outside_its_clip_acts_as_at_the_edge_and_has_the_edges_gradient(log_std, edge):
    @jax.jit
    def measures(log_std):
        policy = ActionDistribution(describe_spaces(UNIT, spaces.Box(-1, 1, (1,)), {}), jnp.stack([0.0, log_std]))
        return jnp.stack([policy.entropy(), policy.log_prob(jnp.array([0.02]))])

    gaussian = stats.norm(0, np.exp(edge))
    assert_allclose(measures(log_std), [gaussian.entropy(), gaussian.logpdf(0.02)], rtol=1e-5)
    for derivative in (jax.jacrev, jax.jacfwd):
        assert_allclose(jax.jit(derivative(measures))(log_std), [1, (0.02 / np.exp(edge)) ** 2 - 1], rtol=1e-5)


def test_a_squashed_density_integrates_to_one_and_matches_its_samples_and_entropy():
    spec, grid = describe_spaces(UNIT, spaces.Box(-1, 1, (1,)), {}), np.linspace(-1, 1, 20_001)[1:-1]

    @jax.jit
    def measure(outputs):
        policy = SquashedDistribution(spec, outputs)
        return policy.log_prob(grid[:, None]), policy.sample_and_log_prob(jax.random.key(0)), policy.entropy()[0]

    log_density, (actions, log_probs), entropy = jax.device_get(measure(np.tile([0.4, -0.5], (len(grid), 1))))
    assert np.trapezoid(np.exp(log_density), grid) == pytest.approx(1, abs=1e-3)
    assert np.trapezoid(-np.exp(log_density) * log_density, grid) == pytest.approx(entropy, abs=1e-3)
    assert np.trapezoid(np.exp(log_density) * grid, grid) == pytest.approx(actions.mean(), abs=0.01)
    assert_allclose(log_probs, np.interp(actions[:, 0], grid, log_density), atol=0.02)


def test_the_divergence_from_the_implied_policy_follows_its_definition():
    spec = describe_spaces(UNIT, spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (1,))]), {})
    (ours, theirs), mask = 0.7 * np.random.default_rng(0).normal(size=(2, 6)), np.array([1, 1, 0, 1], bool)

    @jax.jit
    def divergences():
        policy, behaviour = ActionDistribution(spec, ours, mask), ActionDistribution(spec, theirs, mask)
        return policy.kl(behaviour), policy.kl(policy.implied_by(behaviour, 1.5))

    pi, mu = (np.exp(x[:4][mask]) / np.exp(x[:4][mask]).sum() for x in (ours, theirs))
    implied, grid = np.minimum(pi, 1.5 * mu) / np.minimum(pi, 1.5 * mu).sum(), np.linspace(-20, 20, 40_001)
    p, q = (-0.5 * ((grid - x[4]) / np.exp(x[5])) ** 2 - x[5] - 0.5 * np.log(2 * np.pi) for x in (ours, theirs))
    gaussian = np.trapezoid(np.exp(p) * (p - q), grid)
    assert_allclose(divergences(), [(pi * np.log(pi / other)).sum() + gaussian for other in (mu, implied)], rtol=1e-3)

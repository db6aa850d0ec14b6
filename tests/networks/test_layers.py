import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from oribi.envs.spaces import describe_spaces
from oribi.networks import ActionDistribution, Conv, max_pool, normalizer
from toy_envs import UNIT


def random_window(seed):
    rng = np.random.default_rng(seed)
    size, stride = int(rng.integers(1, 9)), int(rng.integers(1, 6))
    images = rng.normal(size=(2, *rng.integers(size, 24, 2), 3)).astype(np.float32)
    return images, size, stride, ["VALID", "SAME"][seed % 2]


def value_and_gradients(function, *inputs):
    def both(*inputs):
        return function(*inputs), jax.grad(lambda inputs: jnp.sin(function(*inputs)).sum())(inputs)

    return jax.tree.leaves(jax.jit(both)(*inputs))


@pytest.mark.parametrize("seed", range(10))
def test_the_fast_convolution_is_flaxs_with_the_same_parameters(seed):
    images, size, stride, padding = random_window(seed)
    ours, flaxs = Conv(5, size, stride, padding), nn.Conv(5, (size, size), stride, padding)
    params = flaxs.init(jax.random.key(seed), images)
    for pair in zip(*(value_and_gradients(layer.apply, params, images) for layer in (ours, flaxs)), strict=True):
        assert_allclose(*pair, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_max_pool_is_flaxs(seed):
    images, size, stride, padding = random_window(seed)
    ours = value_and_gradients(lambda x: max_pool(x, size, stride, padding), images)
    flaxs = value_and_gradients(lambda x: nn.max_pool(x, (size, size), (stride, stride), padding), images)
    for pair in zip(ours, flaxs, strict=True):
        assert_allclose(*pair, rtol=1e-5, atol=1e-5)


def test_a_mixed_distribution_agrees_with_scipy_and_with_its_own_samples():
    spec = describe_spaces(UNIT, spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])]), {})
    outputs, mask = np.array([0.0, 1, 0.5, 9, -0.5, 0.3, -1], np.float32), np.array([1, 1, 1, 0, 1], bool)
    policy = ActionDistribution(spec, np.tile(outputs, (20_000, 1)), np.tile(mask, (20_000, 1)))
    actions = np.asarray(policy.sample(jax.random.key(0)))
    first, second, gaussian = softmax([0, 1]), softmax([0.5, -np.inf, -0.5]), stats.norm(0.3, np.exp(-1))
    chosen = actions[:, :2].astype(int).T
    assert_allclose(np.bincount(chosen[0] * 3 + chosen[1]) / 20_000, np.outer(first, second).ravel(), atol=0.01)
    assert stats.kstest(actions[:, 2], gaussian.cdf).pvalue > 0.01
    expected = np.log(first[chosen[0]] * second[chosen[1]]) + gaussian.logpdf(actions[:, 2])
    assert_allclose(policy.log_prob(actions), expected, atol=1e-4)
    assert_allclose(policy.entropy(), stats.entropy(first) + stats.entropy(second) + gaussian.entropy(), rtol=1e-5)
    assert_allclose(policy.mode()[0], [1, 0, 0.3])


@pytest.mark.parametrize(("log_std", "edge"), [(-9.0, -5.0), (4.0, 2.0)])
def test_a_log_std_outside_its_clip_acts_as_at_the_edge_and_has_the_edges_gradient(log_std, edge):
    def measures(log_std):
        policy = ActionDistribution(describe_spaces(UNIT, spaces.Box(-1, 1, (1,)), {}), jnp.stack([0.0, log_std]))
        return jnp.stack([policy.entropy(), policy.log_prob(jnp.array([0.02]))])

    gaussian = stats.norm(0, np.exp(edge))
    assert_allclose(measures(log_std), [gaussian.entropy(), gaussian.logpdf(0.02)], rtol=1e-5)
    for derivative in (jax.jacrev, jax.jacfwd):
        assert_allclose(derivative(measures)(log_std), [1, (0.02 / np.exp(edge)) ** 2 - 1], rtol=1e-5)


def test_running_moments_are_exact_far_from_zero_and_skip_excluded_rows():
    rng, moments = np.random.default_rng(0), normalizer.initial_moments((2,))
    values, included = rng.normal(1000, 0.5, (10, 50, 2)).astype(np.float32), rng.random((10, 50)) > 0.3
    included[0] = False
    for batch, rows in zip(values, included, strict=True):
        moments = normalizer.update_moments(moments, jnp.asarray(batch), jnp.asarray(rows), lambda x: x)
    assert_allclose(moments["mean"], values[included].mean(0, np.float64), rtol=1e-6)
    assert_allclose(moments["variance"], values[included].var(0, np.float64), rtol=1e-3)
    standardized = normalizer.standardize_vectors(moments, values[included])
    assert_allclose([standardized.mean(0), standardized.std(0)], 1, atol=0.01)

"""Running moments, and the observations that they standardise."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from numpy.testing import assert_allclose

from oribi.envs.spaces import describe_spaces
from oribi.networks import normalizer
from toy_envs import UNIT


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


def test_normalised_images_lose_their_background_and_keep_what_moves():
    frames = np.random.default_rng(0).integers(200, size=(1, 2, 20, 20), dtype=np.uint8).repeat(20, 0)
    frames[np.arange(20), 0, np.arange(20), 5] += 50
    spec = describe_spaces(spaces.Box(0, 255, (2, 20, 20), np.uint8), UNIT, {})
    images = normalizer.ObservationNormalizer(spec, vectors=False, images=True)
    start = images.initial_moments()
    moments = jax.jit(lambda: images.update(start, frames[None], np.ones((1, 20), bool), lambda x: x))()
    deviation = np.sqrt(frames.var(0).mean() + (0.02 * 255) ** 2)
    assert_allclose(jax.jit(images.standardize)(moments, frames), (frames - frames.mean(0)) / deviation, atol=1e-4)
    assert not jax.jit(images.standardize)(start, frames).any()

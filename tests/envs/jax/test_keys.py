import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32
from numpy.testing import assert_allclose, assert_array_equal

from oribi.envs.jax.keys import quick_key, threefry


def test_quick_keys_use_threefry_and_give_independent_draws():
    key, counters = np.array([3, 2**31 + 5], np.uint32), np.arange(8, dtype=np.uint32)
    assert_array_equal(
        np.ravel(threefry(jnp.array(key), *jnp.split(counters, 2), rounds=20)), threefry_2x32(key, counters)
    )

    @jax.jit
    def draws(key):
        relatives = [key, *jax.random.split(key), jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)]
        return jnp.stack([jax.random.normal(each, (10_000,)) for each in relatives])

    assert_allclose(np.cov(np.vstack([draws(quick_key(key)), draws(quick_key(key + 1))])), np.eye(10), atol=0.05)

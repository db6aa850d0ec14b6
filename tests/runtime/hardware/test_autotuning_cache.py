"""XLA's autotuning cache stays off, since it fails in a read-only home and undoes `deterministic`."""

import jax
import pytest
from jax._src.compiler import get_compile_options

from oribi.experiments.start import compilation_cache
from oribi.runtime.machine import deterministic_kernels


def autotuning_folder():
    """The folder that JAX tells XLA to keep its choices of GPU kernels in."""
    options = get_compile_options(1, 1)  # Its parts are freed with it.
    return options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir


@pytest.fixture(autouse=True)
def with_jaxs_default():
    before = dict(jax.config.values)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "xla_gpu_per_fusion_autotune_cache_dir")
    yield
    for name in ("jax_persistent_cache_enable_xla_caches", "jax_compilation_cache_dir"):
        jax.config.update(name, before[name])


def test_oribis_cache_holds_executables_alone():
    jax.config.update("jax_compilation_cache_dir", None)
    with compilation_cache.held():
        assert jax.config.values["jax_compilation_cache_dir"] and not autotuning_folder()


def test_deterministic_turns_it_off_in_a_users_own_cache():
    jax.devices()
    assert autotuning_folder()
    with deterministic_kernels():
        pass
    with compilation_cache.held():
        assert not autotuning_folder()

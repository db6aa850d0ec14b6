import gc
import os
import shutil
import tempfile
from importlib.metadata import version

import pytest

# These are environment variables, so that the processes that tests start have them too.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # The tests' time goes into compiling tiny networks.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Only profilers read them, and they slow lowering.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # as the command line does


def pytest_configure(config):
    """All test processes share one compilation cache, which is not the user's."""
    if not hasattr(config, "workerinput"):
        cache = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="oribi-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    yield
    jax.clear_caches()

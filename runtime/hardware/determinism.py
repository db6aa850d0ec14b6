"""Asking XLA for GPU kernels that give the same bits every time."""

import contextlib
import os
from collections.abc import Iterator

import jax

from oribi.errors import OribiError
from oribi.runtime.hardware.xla_flags import has_started, starting_with

FLAG = "--xla_gpu_deterministic_ops=true"
_was_read = False  # by XLA, which reads its flags once in a process


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """JAX is started at the end of the block, with the flag. That cannot be undone."""
    global _was_read
    # XLA's autotuning cache ignores the flag, and would hand back kernels that an earlier run chose by their timing.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if _was_read or FLAG in os.environ.get("XLA_FLAGS", "") or (has_started() and jax.default_backend() != "gpu"):
        yield
        return
    if has_started():
        raise OribiError(
            f"deterministic comes too late, since JAX has started. Set XLA_FLAGS={FLAG} before Python does."
        )
    with starting_with(FLAG):
        yield
    _was_read = True

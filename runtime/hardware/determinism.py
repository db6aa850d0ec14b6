"""Asking XLA for GPU kernels that give the same bits every time."""

import contextlib
import os
from collections.abc import Iterator

import jax

from oribi.errors import OribiError

FLAG = "--xla_gpu_deterministic_ops=true"
_was_read = False  # by XLA, which reads its flags once in a process


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """JAX is started at the end of the block, with the flag. That cannot be undone."""
    global _was_read
    before = os.environ.get("XLA_FLAGS", "")
    if _was_read or FLAG in before or (_has_started() and jax.default_backend() != "gpu"):
        yield
        return
    if _has_started():
        raise OribiError(
            f"deterministic comes too late, since JAX has started. Set XLA_FLAGS={FLAG} before Python does."
        )
    os.environ["XLA_FLAGS"] = f"{before} {FLAG}".strip()
    try:
        yield
        jax.jit(lambda: 0).lower().compile()
        _was_read = True
    finally:
        os.environ["XLA_FLAGS"] = before
        if not before:
            del os.environ["XLA_FLAGS"]


def _has_started() -> bool:
    """JAX has no public way to ask, but it refuses this change once it has."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False

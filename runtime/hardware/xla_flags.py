"""XLA reads its flags once in a process, from an environment variable, when JAX starts."""

import contextlib
import os
from collections.abc import Iterator

import jax

# Under jax 0.10, this emitter takes 25 ns to turn one boolean into a number. Asterix-MinAtar does little else.
WITHOUT_TILED_EMITTER = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"


@contextlib.contextmanager
def starting_with(flag: str) -> Iterator[None]:
    """Unless JAX has started, it does so at the end of the block, with the flag. That cannot be undone."""
    if has_started():
        yield
        return
    before = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{before} {flag}".strip()
    try:
        yield
        jax.jit(lambda: 0).lower().compile()
    finally:
        os.environ["XLA_FLAGS"] = before
        if not before:
            del os.environ["XLA_FLAGS"]


def has_started() -> bool:
    """JAX has no public way to ask, but it refuses this change once it has."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False

"""Keeping compiled code from one start to the next."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from oribi.process import SharedChange
from oribi.runtime.hardware.layout import Layout


def can_use_cache(layout: Layout) -> bool:
    """Whether this run's hosts can use the compilation cache. All hosts call this together.

    Only rank 0 fills the cache, and hosts may hang if some start from cached code and others do not. So several must
    all see the same entries. Under jax 0.12, CPU hosts hang even then.
    """
    if layout.hosts.count == 1:
        return True
    listing = zlib.crc32(repr(sorted(entry.name for entry in _folder().glob("*"))).encode())
    return layout.placement.platform.accelerated and len(set(layout.hosts.gather(listing=listing)["listing"])) == 1


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "oribi"


@contextlib.contextmanager
def _configured() -> Iterator[None]:
    if jax.config.values["jax_compilation_cache_dir"]:  # The user has a cache already.
        yield
        return
    ours = {
        "jax_compilation_cache_dir": str(_folder()),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
        # JAX goes on if it cannot write an entry, but XLA's autotuning cache would fail the compilation.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: jax.config.values[name] for name in ours}
    _configure(ours)
    try:
        yield
    finally:
        _configure(before)


def _configure(options: dict[str, object]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads the folder's name only once otherwise.


compilation_cache = SharedChange(_configured)

"""Keeping compiled code from one start to the next."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from oribi.process import SharedChange


@contextlib.contextmanager
def _configured() -> Iterator[None]:
    if jax.config.values["jax_compilation_cache_dir"]:  # The user has a cache already.
        yield
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "oribi"
    ours = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.05}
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

"""Settings of glibc's allocator, for the command line alone. A library has no business making them."""

import ctypes
import platform

from oribi.envs import envpool_registry as registry
from oribi.runtime.machine import usable_cores

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_keeping = False


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Otherwise XLA's temporaries are mapped, and faulted in, anew on every call."""
    global _keeping
    # This works for all threads only if they share one arena, and on a larger machine they would queue for its lock.
    if platform.libc_ver()[0] == "glibc" and usable_cores() <= 4:
        _keeping = True
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**30)


def tune_for_env(env: str, backend: str) -> None:
    """Extends `keep_freed_memory` to threads that start later. Cheap envs lose more to the lock than they gain."""
    if _keeping and not _is_cheap(env, backend):
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def _is_cheap(env: str, backend: str) -> bool:
    try:
        return backend != "gymnasium" and ":" not in env and all(map(registry.is_cheap, env.split(",")))
    except ImportError:  # envpool does not load here.
        return False

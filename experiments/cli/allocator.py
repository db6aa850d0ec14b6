"""Settings of glibc's allocator, for the command line alone. A library has no business making them."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_keeping = False


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Otherwise XLA's temporaries are mapped, and faulted in, anew on every call."""
    global _keeping
    # It takes a single arena, for whose lock the threads of a larger machine would queue.
    if platform.libc_ver()[0] == "glibc" and len(os.sched_getaffinity(0)) <= 4:
        _keeping = True
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**30)


def share_one_arena() -> None:
    """Extends that to all threads that start later. Cheap envs lose more to the lock than they gain."""
    if _keeping:
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)

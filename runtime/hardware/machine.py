"""What this process may use of its machine."""

import os

import psutil


def allowed_cores() -> set[int]:
    """The cores that this process may run on, which on a cluster are far fewer than the machine has."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many those are."""
    return len(allowed_cores())


def available_memory() -> int:
    """In bytes."""
    return psutil.virtual_memory().available

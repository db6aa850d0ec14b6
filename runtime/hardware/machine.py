"""The cores and memory that this process may use. SLURM and containers limit both through cgroups."""

import contextlib
import math
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Both are by the controller's name, which is empty in version 2 of cgroups.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "%s_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_%s_file"),
}


def usable_cores() -> int:
    """The number of CPU cores that this process may keep busy, under its affinity and any CPU quota."""
    return min([len(_affinity()), *_cores_in_quotas()])


def allowed_cores() -> set[int]:
    """The ids of `usable_cores()` cores, to which child processes can be pinned.

    A quota names no cores. The first is then drawn at random, so that a node's containers do not all take the same.
    """
    cores = sorted(_affinity())
    first = secrets.randbelow(len(cores))
    return set((cores[first:] + cores[:first])[: usable_cores()])


def available_memory() -> int:
    """The bytes of RAM that this process may still take. psutil knows only the machine's, and no cgroup's limit."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cores_in_quotas() -> Iterator[int]:
    """The CPU quota of each enclosing cgroup that has one, rounded up to whole cores."""
    for controller, files in _QUOTA_FILES.items():
        for folder in _enclosing_cgroups(controller):
            with contextlib.suppress(OSError, ValueError):  # Version 2 writes "max" for no limit, and version 1 -1.
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _room_in_cgroups() -> Iterator[int]:
    """The bytes left under each enclosing cgroup's limit. Cached files count as room, since they give way."""
    for controller, (limit_file, usage_file, cached_name) in _MEMORY_FILES.items():
        for folder in _enclosing_cgroups(controller):
            with contextlib.suppress(OSError, ValueError):  # This group has no limit.
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit - usage + sum(int(statistics.get(cached_name % age, 0)) for age in ("active", "inactive"))


def _enclosing_cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup under a controller, and of all the groups above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            root = _CGROUPS / (controllers if (_CGROUPS / controllers).exists() else controller)
            # A container's own group may be mounted as the root, while the path still begins at the host's.
            names = Path(group).parts[1:]
            while names and not os.path.isdir(root.joinpath(*names)):
                names = names[1:]
            yield from (root.joinpath(*names[:depth]) for depth in range(len(names) + 1))

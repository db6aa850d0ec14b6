"""What this process may use of its machine."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = {  # by the controller's name, which is empty in version 2
    "": ("memory.max", "memory.current", "%s_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_%s_file"),
}


def allowed_cores() -> set[int]:
    """The cores that this process may run on, which on a cluster are far fewer than the machine has."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many those are."""
    return len(allowed_cores())


def available_memory() -> int:
    """In bytes. psutil knows only the machine's, and not the limit that SLURM or a container has set."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def nvidia_gpus() -> int:
    """How many the driver lists, whether or not JAX can use them."""
    if not shutil.which("nvidia-smi"):
        return 0
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listed.splitlines())


def _room_in_cgroups() -> Iterator[int]:
    """What is left under each limit, from this process's group up. Cached files count as room, since they give way."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller not in _MEMORY_FILES:
            continue
        limit_file, usage_file, cached_name = _MEMORY_FILES[controller]
        for level in (Path(group), *Path(group).parents):
            folder = _CGROUPS / controller / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # There is no such group here, or no limit on it.
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit - usage + sum(int(statistics.get(cached_name % age, 0)) for age in ("active", "inactive"))

"""Sharing a machine's cores and GPUs among runs."""

import dataclasses
import math
import os
import subprocess
import sys
from typing import Any

from oribi.errors import OribiError

_COUNT_GPUS = "import jax; print(sum(device.platform == 'gpu' for device in jax.local_devices()))"
_NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # JAX would take three quarters of a GPU's memory.


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one run at a time may use."""

    cores: list[int]
    gpus: list[str]
    runs_per_gpu: int

    def environment(self) -> dict[str, str]:
        """The variables that hold a process to these GPUs."""
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        return variables | (_NO_PREALLOCATION if self.runs_per_gpu > 1 else {})


def share_out(cores: list[int], gpus: list[str], count: int) -> list[Slot]:
    """Each slot gets some of the cores and GPUs to itself or, where there are too few, one of them in turn.

    All get as many GPUs, even if that leaves some idle, so that runs can be compared by their seconds.
    """

    def share(items: list[Any], slot: int) -> list[Any]:
        start, stop = len(items) * slot // count, len(items) * (slot + 1) // count
        return items[start : max(stop, start + 1)]

    gpus = gpus[: len(gpus) - len(gpus) % count] or gpus
    runs_per_gpu = math.ceil(count / len(gpus)) if gpus else 1
    return [Slot(share(cores, slot), share(gpus, slot), runs_per_gpu) for slot in range(count)]


def find_gpus() -> list[str]:
    """Their ids for CUDA_VISIBLE_DEVICES. JAX is asked in another process, so that this one holds no GPU memory."""
    command = [sys.executable, "-c", _COUNT_GPUS]
    answer = subprocess.run(command, env=os.environ | _NO_PREALLOCATION, capture_output=True, text=True)
    if answer.returncode:
        raise OribiError(f"JAX does not start here: {answer.stderr.strip().splitlines()[-1:]}")
    count, visible = int(answer.stdout.split()[-1]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(gpu) for gpu in range(count)]

"""Sharing a machine's cores and GPUs among runs."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import jax

_MEMORY_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses both names at once.
_SHARED_MEMORY = 0.9  # of a GPU, for all runs on it


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one run at a time may use."""

    cores: list[int]
    gpus: list[str]
    runs_per_gpu: int

    def environment(self) -> dict[str, str]:
        """The environment variables of a process that is held to these GPUs, and to its share of their memory."""
        variables = dict(os.environ)
        variables.pop("SLURM_STEP_NUM_TASKS", None)  # The runs would wait for SLURM's other tasks, as for hosts.
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.runs_per_gpu > 1:
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            if not any(map(variables.get, _MEMORY_FRACTIONS)):  # Each run plans its replay and batches by this limit.
                variables[_MEMORY_FRACTIONS[0]] = f"{_SHARED_MEMORY / self.runs_per_gpu:.4f}"
        return variables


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


@contextlib.contextmanager
def leaving_gpus_alone() -> Iterator[None]:
    """A block in which JAX, if a user's module or env starts it, takes no GPU memory from the runs.

    The setting is not an environment variable, so the processes that train do not inherit it.
    """
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        jax.config.update("jax_platforms", platforms)

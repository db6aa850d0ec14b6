"""Saying when a run leaves its machine's GPUs unused, or mostly idle."""

import logging
import os

import jax

from oribi.experiments.settings.owners import Config
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.machine import nvidia_gpus

_FOR_LARGE_MACHINES = ("atari_gpu", "paper")
_log = logging.getLogger("oribi")


def warn_of_unused_hardware(given: Config, config: Config, layout: Layout) -> None:
    """`config` is `given` once resolved."""
    if not layout.hosts.leads:
        return
    if not layout.placement.platform.accelerated:
        if unusable := describe_unusable_gpus():
            _log.warning(unusable)
    elif config.run.preset not in _FOR_LARGE_MACHINES and "batch_size" not in given.agent.model_fields_set:
        is_atari = str(config.run.preset).startswith("atari")
        remedy = "Use preset=atari_gpu" if is_atari else "Raise num_envs and batch_size"
        _log.warning(f"The preset {config.run.preset} is sized for a few CPU cores. {remedy} to keep a GPU busy.")


def describe_unusable_gpus() -> str | None:
    """For a process in which JAX has only the CPU. It says nothing if the user has asked for that."""
    is_asked_for = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_asked_for or not (gpus := nvidia_gpus()):
        return None
    return (
        f"This machine has {gpus} NVIDIA GPU(s), but JAX cannot use them and runs on the CPU. Install the extra `cuda`."
    )

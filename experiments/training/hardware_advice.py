"""Saying when a run leaves its machine's GPUs unused, or mostly idle."""

import logging

from oribi.experiments.settings.owners import Config
from oribi.runtime.hardware.gpus import find_unused_gpus
from oribi.runtime.hardware.layout import Layout

_FOR_LARGE_MACHINES = ("atari_gpu", "paper")
_log = logging.getLogger("oribi")


def warn_of_unused_hardware(given: Config, config: Config, layout: Layout) -> None:
    """Warns of a GPU that the run does not use, or is too small for. `config` is `given` once resolved."""
    if not layout.hosts.leads:
        return
    if not layout.placement.platform.accelerated:
        if unused := find_unused_gpus():
            _log.warning(unused.message)
    elif config.run.preset not in _FOR_LARGE_MACHINES and "batch_size" not in given.agent.model_fields_set:
        is_atari = str(config.run.preset).startswith("atari")
        remedy = "Use preset=atari_gpu" if is_atari else "Raise num_envs and batch_size"
        _log.warning(f"The preset {config.run.preset} is sized for a few CPU cores. {remedy} to keep a GPU busy.")

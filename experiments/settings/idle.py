"""Settings that were given but cannot act in this run.

A comparison often leaves one in place while it switches a part off, so they are accepted, but not silently.
"""

import logging

from oribi.experiments.settings.run import RunSettings
from oribi.networks import torsos
from oribi.runtime.blueprint import Blueprint
from oribi.trees import leaves

_log = logging.getLogger("oribi")


def warn_of_idle_settings(blueprint: Blueprint, settings: RunSettings, named: set[str]) -> None:
    network, source = blueprint.model.network, blueprint.source
    own_torso = not isinstance(network.torso, str)
    convolves = any(torsos.is_convolved(leaf, network) for leaf in leaves(blueprint.model.spec.observation))
    scheduled = any(value is not None for name, value in blueprint.agent if name.startswith("epsilon_"))
    reasons = [
        (network.memory not in ("lstm", "gru"), "without the built-in LSTM or GRU", "memory_size"),
        (network.memory == "none", "without memory", "burn_in stored_state"),
        (own_torso, "on a torso of your own", "dense compute_dtype"),
        (own_torso and not network.head_dense, "on a torso of your own", "activation"),
        (own_torso or not convolves, "without built-in convolutions", "convolution_activation image_layout"),
        (network.head is not None, "on a head of your own", "head_dense initial_log_std"),
        (not blueprint.model.spec.continuous_size, "without continuous actions", "initial_log_std"),
        (scheduled, "beside an epsilon schedule", "ladder_base ladder_spread"),
        (not settings.evaluate_every, "without evaluate_every", "evaluation_episodes"),
        (not settings.out, "without out", "checkpoint_seconds"),
        (not (settings.out and blueprint.replay), "without out and an agent with replay", "checkpoint_replay"),
        (source.backend == "envpool", "on envpool's envs", "max_restarts"),
        (source.backend == "envpool" or not blueprint.workers, "without worker processes", "env_timeout"),
    ]
    for idle, reason, names in reasons:
        for name in sorted(named.intersection(names.split())) if idle else ():
            _log.warning(f"{name} has no effect {reason}.")

"""Settings that were given but cannot act in this run.

A comparison often leaves one in place while it switches a part off, so they are accepted, but not silently.
"""

import logging
from pathlib import Path

from oribi.experiments.settings.owners import Config
from oribi.networks import Network, torsos
from oribi.networks.memory import MEMORIES
from oribi.runtime.steering import agent_at
from oribi.specs import Spec
from oribi.trees import leaves

Rule = tuple[object, str, list[str]]  # if this is true, then for this reason, these settings have no effect
_log = logging.getLogger("oribi")


def warn_of_idle_settings(given: Config, config: Config, spec: Spec, idle_for_the_env: dict[str, str]) -> None:
    """`config` is `given` once resolved, and `idle_for_the_env` has the reasons of the env's backend."""
    env_rules: list[Rule] = [(True, reason, [name]) for name, reason in idle_for_the_env.items()]
    for settings, rules in (
        (given.agent, _agent_rules(config)),
        (given.network, _network_rules(config.network, spec)),
        (given.run, _run_rules(config) + env_rules),
    ):
        for idle, reason, names in rules:
            for name in names:
                if idle and name in settings.model_fields_set:
                    _log.warning(f"{name} has no effect {reason}.")


def _agent_rules(config: Config) -> list[Rule]:
    scheduled = any(value is not None for name, value in config.agent if name.startswith("epsilon_"))
    return [
        (not agent_at(config.agent, 0).replay(), "without replay", ["replay_capacity", "trust_region"]),
        (config.agent.unroll_length == 1 and dict(config.agent).get("n_step") != 1, "with unroll_length=1", ["n_step"]),
        (config.network.memory == "none", "without memory", ["burn_in", "stored_state"]),
        (scheduled, "beside an epsilon schedule", ["ladder_base", "ladder_spread"]),
    ]


def _network_rules(network: Network, spec: Spec) -> list[Rule]:
    own_torso = not isinstance(network.torso, str)
    used = MEMORIES[network.memory].settings if isinstance(network.memory, str) else ()
    convolves = not own_torso and any(torsos.is_convolved(leaf, network) for leaf in leaves(spec.observation))
    return [
        (not used, "without a built-in memory", ["memory_size"]),
        (True, "with this memory", [name for name in ("memory_layers", "memory_window") if name not in used]),
        (own_torso, "on a torso of your own", ["compute_dtype", "dense", "normalize_layers"]),
        (own_torso and not network.head_dense, "on a torso of your own", ["activation"]),
        (not convolves, "without built-in convolutions", ["convolution_activation", "image_layout"]),
        (network.head is not None, "on a head of your own", ["head_dense", "initial_log_std"]),
        (not spec.continuous_size, "without continuous actions", ["initial_log_std"]),
    ]


def _run_rules(config: Config) -> list[Rule]:
    run = config.run
    return [
        (not run.remote_actors, "without remote_actors", ["ray_address", "remote_resources", "remote_timeout"]),
        (run.remote_actors, "beside remote_actors", ["actors", "actor_devices"]),
        (not run.evaluate_every, "without evaluate_every", ["evaluation_episodes"]),
        (run.init_from is None, "without init_from", ["init_partial"]),
        (not isinstance(run.init_from, Path), "unless init_from is a run", ["init_checkpoint"]),
        (not run.out, "without out", ["checkpoint_seconds", "keep_checkpoints"]),
        (
            not (run.out and agent_at(config.agent, 0).replay()),
            "without out and an agent with replay",
            ["checkpoint_replay"],
        ),
    ]

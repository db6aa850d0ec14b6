"""Values for the settings that a user leaves out.

A preset is a list of layers, and later layers win. A layer applies to one class of agent and its subclasses, and
holds settings of the agent, the network and the run side by side. A dict under "memory" applies only to
recurrent networks, one under "no_memory" only to the others, and one under "images" only to observations with an image.
"""

import inspect
from typing import Any

from oribi.agents import A3C, PPO, R2D2, ActorCritic, Agent, Impala
from oribi.envs.source import EnvSource
from oribi.errors import OribiError, suggestion
from oribi.networks import Network
from oribi.specs import Spec
from oribi.trees import leaves

Layers = list[tuple[type[Agent], dict[str, Any]]]

_SMALL_INPUTS: Layers = [
    (Agent, {"num_envs": 32, "normalize_observations": True, "memory_size": 64}),
    (ActorCritic, {"activation": "tanh", "separate_value": True, "normalize_rewards": True}),
    # Momentum on top of stale actors makes single-pass agents overshoot, so they use RMSProp.
    (ActorCritic, {"unroll_length": 16, "batch_size": 32, "optimizer": "rmsprop", "learning_rate": 2e-3}),
    # Once a task is solved, gradients fade, and one rare mistake would take a step that wipes the memory.
    (Impala, {"memory": {"max_update_size": 1.0}}),
    (A3C, {"batch_size": 16, "learning_rate": 1e-3, "memory": {"max_update_size": 1.0}}),
    (PPO, {"unroll_length": 64, "optimizer": "adam", "learning_rate": 1e-3}),
    (R2D2, {"num_envs": 16, "unroll_length": 8, "batch_size": 32, "n_step": 3, "dense": (128, 128)}),
    (R2D2, {"learning_rate": 1e-3, "max_gradient_norm": 10.0, "target_period": 50, "ladder_spread": 4.0}),
    (R2D2, {"memory": {"unroll_length": 16, "burn_in": 4, "batch_size": 16, "dense": (64,), "head_dense": (64,)}}),
]
# A lander that hovers for ever is a local optimum. It takes a long horizon, more noise and more updates to leave it.
_EAGER = {"discount": 0.997, "entropy_weight": 0.03, "num_envs": 16, "batch_size": 16, "max_update_size": 1.0}
_VECTOR: Layers = [
    *_SMALL_INPUTS,
    (Impala, {"no_memory": _EAGER | {"learning_rate": 5e-3}}),
    (A3C, {"no_memory": _EAGER | {"learning_rate": 3e-3}}),
    (PPO, {"no_memory": {"discount": 0.997}}),
]
_CONTROL: Layers = [
    *_SMALL_INPUTS,
    (ActorCritic, {"activation": "relu"}),
    # At this learning rate, IMPALA is unsteady on Pendulum unless its data is fresh.
    (Impala, {"num_envs": 16, "batch_size": 16, "max_update_size": 1.0, "lag": 0}),
    (A3C, {"num_envs": 16, "max_update_size": 1.0, "learning_rate": 1.5e-3, "entropy_weight": 0.02}),
    (PPO, {"entropy_weight": 0.0}),
]
# Falling over pays at once and costs later. Only long horizons, fresh data and little noise keep a body upright.
_LOCOMOTION: Layers = [
    *_SMALL_INPUTS,
    (ActorCritic, {"unroll_length": 128, "discount": 0.995, "trace_decay": 0.97, "lag": 0}),
    (ActorCritic, {"initial_log_std": -1.0, "entropy_weight": 0.0, "optimizer": "adam", "learning_rate": 1e-3}),
    # Values are large at this discount. At full weight, clipping their gradient would mute the policy's after a fall.
    (Impala, {"num_envs": 16, "batch_size": 8, "discount": 0.997, "trace_decay": 0.99, "value_weight": 0.01}),
    (PPO, {"epochs": 5, "minibatches": 8}),
]
_GRID: Layers = [
    *_SMALL_INPUTS,
    (Agent, {"dense": (64, 64), "activation": "relu", "separate_value": False, "normalize_rewards": False}),
    (ActorCritic, {"learning_rate": 1e-3}),
    (A3C, {"batch_size": 32}),
    # Before the first reward, normalised advantages are pure noise, which the policy would follow.
    (ActorCritic, {"normalize_advantages": False, "normalize_rewards": True, "entropy_weight": 0.002}),
    (Impala, {"entropy_weight": 0.005, "max_update_size": 1.0}),
    # Rewards are rare, so some envs act almost at random, and small values are scaled above the optimiser's noise.
    (R2D2, {"ladder_base": 0.95, "ladder_spread": 30.0, "normalize_rewards": True, "learning_rate": 3e-4}),
    (R2D2, {"num_envs": 32, "unroll_length": 16, "batch_size": 16, "n_step": 8, "discount": 0.97, "replay_ratio": 2.0}),
    (R2D2, {"replay_capacity": 300_000}),
]
_PIXELS: Layers = [
    (Agent, {"num_envs": 32, "normalize_observations": True}),
    (ActorCritic, {"unroll_length": 20, "batch_size": 32, "learning_rate": 6e-4, "normalize_rewards": True}),
    (A3C, {"batch_size": 16, "learning_rate": 3e-4}),
    (PPO, {"unroll_length": 32, "learning_rate": 2.5e-4, "clip": 0.1}),
    (R2D2, {"unroll_length": 10, "batch_size": 16, "n_step": 3, "learning_rate": 2.5e-4, "max_gradient_norm": 10.0}),
    (R2D2, {"replay_min_size": 10_000, "target_period": 200, "anneal_learning_rate": False, "ladder_spread": 4.0}),
    (R2D2, {"memory": {"unroll_length": 20, "burn_in": 10, "batch_size": 8}}),
]
_ATARI: Layers = [
    *_PIXELS,
    (ActorCritic, {"clip_rewards": True, "normalize_rewards": False}),
    (R2D2, {"replay_capacity": 300_000}),
]
_ATARI_SMALL: Layers = [
    *_ATARI,
    (Agent, {"num_envs": 16, "normalize_images": True, "convolutions": ((16, 8, 4), (32, 4, 2)), "dense": (256,)}),
    (ActorCritic, {"batch_size": 16}),
    # With less entropy, Pong's policy settles on one winning shot and stops looking for the other balls.
    (Impala, {"optimizer": "rmsprop", "learning_rate": 4e-4, "max_update_size": 1.0, "entropy_weight": 0.03}),
    (R2D2, {"n_step": 5, "target_period": 100}),
]

_SUMMED_LOSS = {
    "loss_reduction": "sum",
    "max_gradient_norm": 40.0,
    "optimizer": "rmsprop_tf",
    "trace_decay": 1.0,
    "normalize_advantages": False,
}
_PAPER: Layers = [
    (Agent, {"atari_protocol": "impala", "clip_rewards": True}),
    (Impala, _SUMMED_LOSS | {"unroll_length": 20, "batch_size": 32, "num_envs": 128}),
    (Impala, {"learning_rate": 6e-4, "optimizer_epsilon": 0.01, "images": {"torso": "deep"}}),
    (
        A3C,
        _SUMMED_LOSS | {"unroll_length": 5, "batch_size": 1, "num_envs": 16, "actors": 16, "lag": 0, "pacing": "free"},
    ),
    (A3C, {"learning_rate": 7e-4, "optimizer_epsilon": 0.1}),
    (A3C, {"images": {"convolutions": ((16, 8, 4), (32, 4, 2)), "dense": (256,)}}),
    (PPO, {"unroll_length": 128, "batch_size": 8, "num_envs": 8, "lag": 0, "epochs": 3, "minibatches": 4, "clip": 0.1}),
    (PPO, {"learning_rate": 2.5e-4, "optimizer_epsilon": 1e-5, "max_gradient_norm": 0.5, "value_weight": 1.0}),
    (R2D2, {"atari_protocol": "r2d2", "clip_rewards": False, "num_envs": 256, "discount": 0.997, "n_step": 5}),
    (R2D2, {"unroll_length": 80, "burn_in": 40, "batch_size": 64, "loss_reduction": "sum_over_time"}),
    (
        R2D2,
        {"learning_rate": 1e-4, "anneal_learning_rate": False, "optimizer_epsilon": 1e-3, "max_gradient_norm": 40.0},
    ),
    (R2D2, {"target_period": 2500, "replay_capacity": 4_000_000, "replay_min_size": 200_000, "replay_ratio": 0.8}),
    (
        R2D2,
        {"memory": "lstm", "memory_size": 512, "head_dense": (512,), "previous_action": True, "previous_reward": True},
    ),
]

PRESETS = {
    "vector": _VECTOR,
    "control": _CONTROL,
    "locomotion": _LOCOMOTION,
    "grid": _GRID,
    "pixels": _PIXELS,
    "atari": _ATARI,
    "atari_small": _ATARI_SMALL,
    "paper": _PAPER,
}


def env_family(source: EnvSource, spec: Spec) -> str:
    roles = {leaf.role for leaf in leaves(spec.observation)}
    if "image" in roles:
        return "atari" if source.atari_protocol else "pixels"
    if "grid" in roles:
        return "grid"
    return "locomotion" if spec.continuous_size >= 3 else "control" if spec.continuous_size else "vector"


def preset_for(name: str, agent: Agent, network: Network, spec: Spec) -> dict[str, Any]:
    """The preset's settings, without those that would override what the user has built."""
    has_images = any(leaf.role == "image" for leaf in leaves(spec.observation))
    values = preset_values(name, agent, {"memory": network.memory != "none", "images": has_images})
    own_classes = [kind for kind in type(agent).__mro__ if not kind.__module__.startswith("oribi.")]
    left_alone = {setting for kind in own_classes for setting in inspect.get_annotations(kind)}
    if network.model_fields_set & {"torso", "convolutions"}:
        left_alone |= {"torso", "convolutions"}
    if network.head or not (isinstance(network.torso, str) and isinstance(network.memory, str)):
        left_alone.add("separate_value")
    return {setting: value for setting, value in values.items() if setting not in left_alone}


def preset_values(name: str, agent: Agent, conditions: dict[str, bool]) -> dict[str, Any]:
    if name not in PRESETS:
        raise OribiError(f"There is no preset {name!r}.{suggestion(name, PRESETS)} Choose from {', '.join(PRESETS)}.")
    values: dict[str, Any] = {}
    conditions = conditions | {"no_memory": not conditions["memory"]}
    for kind, layer in PRESETS[name]:
        for setting, value in layer.items() if isinstance(agent, kind) else ():
            if not isinstance(value, dict):
                values[setting] = value
            elif conditions[setting]:
                values |= value
    return values

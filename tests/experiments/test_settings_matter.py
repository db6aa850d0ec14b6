"""Every setting of an agent or a network changes what is learned. A new setting fails here until it is listed."""

import functools
import re

import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from small_agents import ALL_AGENTS

import oribi
from custom_modules import Head
from oribi.agents import ActorCritic, Agent
from oribi.agents.q_learning import QLearning
from oribi.agents.r2d2 import ReplayQLearning
from oribi.agents.sac import SoftActorCritic
from oribi.envs.spaces import describe_spaces
from oribi.networks.built_model import BuiltModel
from support import flat, small_network, train
from toy_envs import UNIT, Sampler

CHANGES = {
    Agent: {
        "learning_rate": 0.1,
        "anneal_learning_rate": False,
        "learning_rate_hold": 0.5,
        "discount": 0.5,
        "unroll_length": 3,
        "batch_size": 3,
        "optimizer": "rmsprop_tf",
        "optimizer_epsilon": 0.1,
        "max_gradient_norm": 1e-3,
        "max_update_size": 0.1,
        "loss_reduction": "sum",
        "clip_rewards": True,
        "normalize_rewards": False,
        "reward_multiplier": 0.1,
    },
    ActorCritic: {"value_weight": 2.0, "entropy_weight": 1.0, "trace_decay": 0.1, "normalize_advantages": False},
    oribi.Impala: {
        "rho_bar": 0.5,
        "c_bar": 0.5,
        "epochs": 3,
        "minibatches": 3,
        "clip": 1e-4,
        "popart": True,
        "lean_steps": 1,
        "replay_fraction": 0.5,
        "replay_capacity": 48,
        "trust_region": 1e-9,
    },
    SoftActorCritic: {
        "target_rate": 0.5,
        "initial_temperature": 1.0,
        "target_entropy": 5.0,
        "replay_capacity": 48,
        "replay_min_size": 200,
        "replay_ratio": 1.0,
    },
    oribi.SAC: {"critic_dense": (3,), "layer_norm": False, "n_step": 1},
    oribi.SimbaV2: {"critic_width": 3, "critic_blocks": 2, "twin_critics": False, "bins": 3},
    oribi.A3C: {},
    oribi.PPO: {"epochs": 3, "minibatches": 4, "clip": 1e-4},
    QLearning: {"epsilon_start": 0.2, "epsilon_end": 0.9, "epsilon_steps": 1000},
    oribi.PQN: {"trace_decay": 0.1, "epochs": 3, "minibatches": 4},
    ReplayQLearning: {
        "burn_in": 3,
        "stored_state": False,
        "n_step": 1,
        "target_period": 1,
        "replay_capacity": 48,
        "replay_min_size": 50,
        "replay_ratio": 1.0,
        "sequence_period": 4,
        "priority_exponent": 0.0,
        "importance_exponent": 0.0,
    },
    oribi.QRDQN: {"quantiles": 2, "huber_threshold": 0.01},
    oribi.R2D2: {
        "double_q": False,
        "dueling": False,
        "value_rescaling": False,
        "quantiles": 2,
        "ladder_base": 1.0,
        "ladder_spread": 0.0,
    },
    oribi.Network: {
        "torso": "mlp",
        "memory": "gru",
        "memory_size": 3,
        "memory_layers": 2,
        "memory_window": 3,
        "frozen": "torso",
        "head": Head,
        "previous_action": True,
        "previous_reward": True,
        "convolutions": [[2, 3, 3, 2]],
        "dense": [3],
        "head_dense": [3],
        "initial_log_std": -1.0,
        "activation": "elu",
        "convolution_activation": "tanh",
        "normalize_layers": True,
        "normalize_convolutions": "map",
        "residual_blocks": 1,
        "separate_value": True,
        "policy_inputs": ["image"],
        "value_inputs": ["image"],
        "normalize_observations": False,
        "normalize_images": True,
        "image_layout": "channels_last",
        "compute_dtype": "bfloat16",
    },
}


# Some settings act only beside another, which both sides of their comparison then get.
WITH_A_SCHEDULE = {"epsilon_start": 1.0, "epsilon_end": 0.01}
NEEDS = {"burn_in": {"burn_in": 1}, "stored_state": {"burn_in": 1}} | dict.fromkeys(
    ["epsilon_start", "epsilon_end", "epsilon_steps"], WITH_A_SCHEDULE
)
NEEDS_IN_IMPALA = {name: {"replay_fraction": 0.5} for name in ("replay_capacity", "trust_region")}
NEEDS_IN_IMPALA["lean_steps"] = {"rewarded": False}
# These need goals, demonstrations or an evaluation, and their own tests show what they do.
TESTED_ELSEWHERE = {"hindsight_goals", "demonstration_share", "evaluation_epsilon"}


@functools.cache
def learned(name, memory, rewarded=True, **settings):
    agent = ALL_AGENTS[name]
    agent = agent.replace(**({"learning_rate": 0.02} if isinstance(agent, QLearning) else {}) | settings)
    env_kwargs = {"action_space": UNIT} if isinstance(agent, SoftActorCritic) else {}
    wrappers = [] if rewarded else [functools.partial(TransformReward, func=lambda _: 0.0)]
    steps = 480 if isinstance(agent, SoftActorCritic) else 120  # These learn from 16 batches at once.
    run = train(agent, Sampler, steps, small_network(memory=memory), env_kwargs=env_kwargs, wrappers=wrappers)
    return flat(run.policy.params)


def is_ignored(name, setting, value):
    memory = "gru" if setting in ("burn_in", "stored_state") else "none"
    both = (NEEDS_IN_IMPALA if name == "impala" else NEEDS).get(setting, {})
    return np.array_equal(learned(name, memory, **both | {setting: value}), learned(name, memory, **both))


@pytest.mark.thorough
def test_a_setting_at_the_value_that_it_had_anyway_counts_as_ignored():
    assert is_ignored("impala", "c_bar", 1.0)
    assert is_ignored("r2d2", "epsilon_steps", 120 // 5)


def test_no_setting_is_missing_from_the_list():
    for kind in (*map(type, ALL_AGENTS.values()), oribi.Network):
        listed = {name for base in kind.__mro__ for name in CHANGES.get(base, ())}
        assert set(kind.model_fields) - TESTED_ELSEWHERE == listed


@pytest.mark.parametrize("name", [name for name in ALL_AGENTS if name != "appo"])
@pytest.mark.thorough
def test_each_agent_setting_changes_the_learned_parameters(name):
    """IMPALA stands for all in the settings that every agent, or every actor-critic, has."""
    bases = [base for base in type(ALL_AGENTS[name]).__mro__ if name == "impala" or base not in (Agent, ActorCritic)]
    changes = {setting: value for base in bases for setting, value in CHANGES.get(base, {}).items()}
    assert [setting for setting, value in changes.items() if is_ignored(name, setting, value)] == []


@pytest.mark.thorough
def test_each_network_setting_changes_the_computation():
    space = spaces.Dict(vector=UNIT, image=spaces.Box(0, 255, (2, 20, 20), np.uint8))
    spec = describe_spaces(space, UNIT, {})

    def computation(**change):
        network = small_network(memory="attention", memory_size=4, normalize_observations=True)
        model = BuiltModel(network.replace(**change), spec, "policy")
        if "initial_log_std" in change:
            return jax.jit(model.init)(jax.random.key(0))["weights"]["shared"]["head"]["log_std"].max().item()
        program = jax.make_jaxpr(model.step)(model.param_shapes, spec.dummy_step(1), model.initial_memory(1))
        return re.sub(r" at 0x\w+", "", str(program)), model.frozen

    unchanged = computation()
    assert computation() == unchanged
    assert computation(initial_log_std=-1.0) == -1.0
    changes = CHANGES[oribi.Network].copy()
    assert computation(separate_value=True, value_inputs=changes.pop("value_inputs")) != computation(
        separate_value=True
    )
    assert [name for name, value in changes.items() if computation(**{name: value}) == unchanged] == []

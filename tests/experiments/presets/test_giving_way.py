"""A preset never causes a refusal of what the user has set, and never overrides it."""

import random
import types

import flax.linen as nn
import jax
import numpy as np
import pytest
from resolving import examined, resolved

import oribi
from oribi.runtime.checks import check_agent
from oribi.runtime.compiled.program import lay_out_shards
from oribi.runtime.devices import lay_out
from oribi.runtime.hosts import Hosts
from oribi.runtime.replay.buffer import ReplaySizes
from oribi.settings import given_values
from oribi.types import Trajectory

JAX_ENV = "jax_envs:WALK"
PRESETS = {
    "CartPole-v1": ["vector", "grid"],
    "Hopper-v4": ["locomotion", "control"],
    "Pong-v5": ["atari", "atari_small", "atari_gpu", "paper"],
    JAX_ENV: ["vector", "planes", "paper", "atari_gpu"],
}
# The values of one line cannot clash with those of another, on any number of hosts that is drawn.
CHOICES = [
    [{"batch_size": size} for size in (12, 24, 1200)] + [{"minibatches": count} for count in (3, 50)],
    [{"num_envs": count} for count in (12, 60, 6000)] + [{"actors": 5}, {"actors": 70}, {"replay_capacity": 6000}],
    [{"n_step": 30}, {"sequence_period": 25}, {"burn_in": 100}, {"unroll_length": 2}, {"replay_fraction": 0.5}],
    [{"devices": 2}, {"devices": 4}, {"replay_min_size": 5_000_000}, {"lag": 3}],
]


class SeveralHosts(Hosts):
    def gather(self, **numbers):
        return {name: np.full(self.count, number) for name, number in numbers.items()}


@pytest.mark.parametrize("env", PRESETS)
def test_whatever_the_user_sets_can_be_laid_out_and_takes_effect(env):
    rng, (source, spec) = random.Random(0), examined(env)
    model = types.SimpleNamespace(spec=spec, param_shapes={"weights": {}})
    dummy = Trajectory(spec.dummy_step(2, 1), {}, {})
    for _ in range(150):
        kind = rng.choice([oribi.Impala, oribi.A3C, oribi.PPO, oribi.SAC if spec.continuous_size else oribi.R2D2])
        hosts = SeveralHosts(rng.choice([1, 2, 3]))
        drawn = {name: value for line in rng.sample(CHOICES, 2) for name, value in rng.choice(line).items()}
        if source.jittable:
            drawn = {name: value for name, value in drawn.items() if name != "actors"}
            if "devices" in drawn:  # Its shards must divide the user's own sizes.
                hosts = SeveralHosts(1)
        own = {name: value for name, value in drawn.items() if name in kind.model_fields} | {"clip_rewards": False}
        of_the_run = {name: drawn[name] for name in ("num_envs", "actors", "devices", "lag") if name in drawn}
        given, config = resolved(kind(**own), env, hosts=hosts.count, preset=rng.choice(PRESETS[env]), **of_the_run)
        agent, _, run = config
        for before, after in zip(given, config, strict=True):
            assert given_values(before).items() <= dict(after).items()
        if source.jittable:
            assert (run.pacing, run.actors) == ("fixed", None)
            layout, _ = lay_out_shards(run, agent, source, model, hosts, runs=1)
        else:
            layout = lay_out(run, agent, source, model, hosts)
        check_agent(agent, layout)
        assert agent.unroll_length >= own.get("n_step", 1)
        if replay := agent.replay():
            sizes = ReplaySizes(replay, agent.unroll_length, spec, dummy, layout.num_envs, hosts.count)
            if "replay_min_size" in own and "replay_capacity" not in own:
                assert sizes.min_size(total_steps=10**9) == own["replay_min_size"] / hosts.count


def test_sizes_that_clash_with_nothing_stay_the_presets():
    _, (agent, _, run) = resolved(oribi.Impala(batch_size=4), hosts=2)
    assert (agent.minibatches, agent.unroll_length, run.num_envs) == (2, 32, 32)


def test_freezing_one_tower_gives_the_network_two():
    assert resolved(oribi.Impala(), "Pong-v5", {"frozen": "value"})[1].network.separate_value


def test_paper_gives_ppo_its_settings_for_mujoco():
    _, (agent, network, run) = resolved(oribi.PPO(), "Hopper-v4", preset="paper")
    horizon = agent.batch_size * agent.unroll_length
    assert (horizon, horizon // agent.minibatches, agent.epochs, run.num_envs) == (2048, 64, 10, 1)
    assert (agent.learning_rate, agent.clip, agent.entropy_weight, agent.clip_rewards) == (3e-4, 0.2, 0, False)
    assert (agent.discount, agent.trace_decay, network.dense, network.activation) == (0.99, 0.95, (64, 64), "tanh")


@pytest.mark.parametrize(
    ("kind", "env", "preset"),
    [
        (oribi.Impala, "Hopper-v4", "paper"),
        (oribi.PPO, "CartPole-v1", "paper"),
        (oribi.A3C, "Hopper-v4", "atari_small"),
    ],
)
def test_ataris_settings_are_refused_elsewhere_until_the_user_decides_on_clipping(kind, env, preset):
    with pytest.raises(oribi.OribiError, match=r"settings for Atari.*set clip_rewards"):
        resolved(kind(), env, preset=preset)
    for clip in (False, True):
        assert resolved(kind(clip_rewards=clip), env, preset=preset)[1].agent.clip_rewards == clip
    assert resolved(kind(), "Pong-v5", preset=preset)[1].agent.clip_rewards


class OwnLoss(oribi.Impala):
    def loss(self, *arguments):
        return super().loss(*arguments)


def test_a_preset_does_not_lean_trained_weights_or_a_users_loss():
    def lean_steps(agent, **settings):
        return resolved(agent, "Pong-v5", preset="atari_small", **settings)[1].agent.lean_steps

    torso = nn.Dense(1).bind(jax.eval_shape(nn.Dense(1).init, jax.random.key(0), np.zeros(1)))
    assert (lean_steps(oribi.Impala()), lean_steps(oribi.Impala(lean_steps=5), init_from="run")) == (8192, 5)
    assert not any(
        [
            lean_steps(OwnLoss()),
            lean_steps(oribi.Impala(), init_from="run"),
            lean_steps(oribi.Impala(), network={"torso": torso}),
        ]
    )

"""Diagnostic metrics against their definitions, and the warnings that a run and a report give."""

import collections
import copy
import json
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest

import oribi
from oribi.agents.actor_critic import ratios_and_kl
from oribi.experiments import diagnostics
from oribi.experiments.reports import report as files
from oribi.networks.parts import by_path
from oribi.runtime.gradient import dormant_units
from support import AGENTS, collect_batch, experiment, learner_state, raw_gradient, small_network, train
from toy_envs import Counter, Sampler

SETTINGS = {"entropy_weight": 0.01, "discount": 0.99}
RISING, FLAT = np.linspace(20, 500, 40), 20 + np.random.default_rng(0).normal(size=40)
COLLAPSING = 0.7 * 0.5 ** np.arange(40.0)


def faults(settings=SETTINGS, steps_each=1000, **columns):
    healthy = {"episode_return": RISING, "entropy": 0.6, "kl": 0.01, "policy_lag": 1, "reward_rms": 1, "value_rms": 90}
    found = diagnostics.Diagnosis()
    for index in range(40):
        row = {name: np.broadcast_to(x, 40)[index].item() for name, x in (healthy | columns).items() if x is not None}
        found.add(row | {"step": steps_each * (index + 1), "episodes": 5 * index})
    return found.faults(settings)


@pytest.mark.parametrize(
    ("columns", "kind", "remedy"),
    [
        ({"reward_rms": 0, "episode_return": None}, "reward", "entropy_weight"),
        ({"episode_return": -200}, "reward", "all have had the return -200"),
        ({"episode_return": FLAT, "entropy": COLLAPSING}, "entropy", "entropy_weight"),
        ({"episode_return": np.r_[RISING[::2], FLAT[:20]], "entropy": COLLAPSING}, "entropy", "entropy_weight"),
        ({"episode_return": FLAT, "entropy": np.linspace(1.4, -6, 40)}, "entropy", "entropy_weight"),
        ({"episode_return": FLAT, "kl": 1.0, "policy_lag": 16}, "staleness", "Lower lag"),
        ({"value_rms": 1.5 ** np.arange(40)}, "values", "learning_rate"),
    ],
)
def test_each_fault_is_named_alone_with_what_to_try(columns, kind, remedy):
    found = faults(**columns)
    assert list(found) == [kind] and remedy in found[kind]
    assert not faults(steps_each=10, **columns)


@pytest.mark.parametrize(
    ("agent", "remedy"),
    [(oribi.R2D2(), "ladder_base"), (oribi.R2D2(epsilon_steps=9), "epsilon_end"), (oribi.PQN(), "epsilon_end")],
)
def test_the_advice_to_explore_names_a_setting_that_acts(agent, remedy):
    assert f"higher {remedy}." in faults(dict(agent), episode_return=-200)["reward"]


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"entropy": COLLAPSING},  # as a solved task's does
        {"kl": 1.0, "policy_lag": 16},
        {"episode_return": FLAT, "kl": 1.0, "policy_lag": 0},
        {"episode_return": FLAT, "entropy": np.linspace(1.4, -1, 40)},
        {"reward_rms": np.r_[1, np.zeros(39)]},
        {"reward_rms": 100, "value_rms": 1e4},
        {"value_rms": 5e4, "settings": {"discount": 1.0}},
        {"value_rms": 5e4, "settings": {"discount": [[0, 0.9], [10, 0.9999]]}},
        {"value_rms": float("nan"), "entropy": "high", "kl": None},
    ],
)
def test_a_run_that_has_none_of_them_gets_no_advice(columns):
    assert not faults(**columns)


def test_one_report_does_not_show_that_all_returns_are_equal():
    found = diagnostics.Diagnosis()
    found.add({"step": 500_000, "episodes": 3000, "episode_return": 482.8})
    assert not found.faults(SETTINGS)


def test_a_run_says_it_once_and_so_does_its_report(monkeypatch, caplog):
    monkeypatch.setattr(diagnostics, "_FEWEST_STEPS", 50)
    monkeypatch.setattr(files, "draw_figures", lambda *_: None)
    train("impala", lambda: gym.wrappers.TransformReward(Counter(), lambda _: 0.0), 200, out="barren", seed=3)
    (line,) = caplog.messages
    assert line.startswith("Seed 3, step ") and "No reward has been seen" in line
    assert "barren: No reward has been seen" in json.dumps(oribi.report(Path("barren"))["notes"])


def test_the_mean_of_the_kl_terms_is_the_divergence():
    actor, learner = np.random.default_rng(0).dirichlet(np.ones(5), 2)
    _, terms = ratios_and_kl(np.log(learner), np.log(actor))
    assert actor @ terms == pytest.approx(actor @ np.log(actor / learner), rel=1e-5)


@pytest.mark.parametrize("lag", [0, 2])
def test_only_stale_data_diverges_and_is_clipped(lag):
    agent = AGENTS["impala"].replace(learning_rate=0.05, clip=0.2)
    last = train(agent, Sampler, 160, lag=lag, report_every=160).metrics[-1]
    assert (last["kl"] > 1e-5, last["clip_fraction"] > 0.05) == (lag > 0, lag > 0)


def test_the_sizes_of_rewards_and_values_are_those_that_the_agent_sees():
    agent = AGENTS["impala"].replace(discount=0.0, normalize_rewards=False)
    last = train(agent, lambda: gym.wrappers.TransformReward(Counter(), lambda _: -3.0), 48, lag=0).metrics[-1]
    assert (last["reward_rms"], last["value_rms"]) == pytest.approx((3, 3), rel=1e-4)


@pytest.mark.parametrize("normalize_layers", [False, True])
def test_dormant_units_are_those_that_no_step_activates(normalize_layers):
    network = small_network(dense=(32,), activation="relu", normalize_layers=normalize_layers)
    built = experiment(AGENTS["impala"], Sampler, network)
    params = learner_state(built)["params"]

    def with_biases(path, x):
        is_hidden = x.shape == (32,) and path[-1].key == "bias"
        return np.where(np.arange(32) < 8, -100, 100).astype(x.dtype) if is_hidden else x

    built.loop.learner.initialize(0, by_path(jax.tree.map_with_path(with_biases, params)))
    raw_gradient(built, collect_batch(built, 4))
    assert built.loop.learner.take_metrics(built.layout.hosts)["dormant_units"] == 0.25


def test_each_layer_is_judged_on_its_own_scale():
    layers = {"a": {"bias": np.r_[np.zeros(16), np.ones(16)]}, "b": {"bias": np.full(96, -1e-9)}}
    assert dormant_units(layers | {"head": {"bias": np.zeros(4)}}) == {"dormant_units": 0.125}
    assert dormant_units({"a": {"kernel": np.zeros((32, 32))}}) == {}


def test_the_profile_leaves_out_an_actors_wait_for_the_compiler(capsys):
    spent = {"actor": collections.Counter(), "learner": collections.Counter()}

    class Loop(list):
        def seconds(self):
            return copy.deepcopy(spent)

    profile = diagnostics._Profile(Loop())
    for waited in (0, 40, 1, 1):  # The wait during the first round is counted in the second.
        spent["actor"].update(env=9, wait=waited)
        spent["learner"].update(learn=5, wait=5)
        profile.on_round(0)
    profile.on_stop({}, alone=True)
    assert "90% stepping envs, 10% waiting" in capsys.readouterr().err

"""Small seeded tasks that only correct code can learn, with presets."""

import pytest

import oribi
from support import AGENTS
from toy_envs import Cue, Mission

QUIET = {"workers": 0, "devices": 1, "quiet": True}


def score(agent, env, steps, memory="none", **settings):
    run = oribi.train(agent, env, steps=steps, network=oribi.Network(memory=memory), **QUIET | settings)
    return oribi.evaluate(run.policy, env, 200, greedy=True, env_kwargs=settings.get("env_kwargs")).mean


@pytest.mark.parametrize("name", AGENTS)
def test_an_lstm_remembers_a_cue_for_seven_steps(name):
    assert score(type(AGENTS[name])(), Cue, 20_000, "lstm") > 0.95


def test_without_memory_the_cue_task_stays_at_chance():
    assert 0.38 < score(oribi.Impala(), Cue, 20_000) < 0.62


def test_r2d2_learns_first_steps_under_a_burn_in():
    assert score(oribi.R2D2(burn_in=4), Cue, 6_000, "lstm", env_kwargs={"delay": 0}) > 0.95


def test_a_mission_string_alone_can_decide_the_action():
    assert score(oribi.Impala(), Mission, 20_000) > 0.95


def test_impala_solves_cartpole():
    assert score(oribi.Impala(), "CartPole-v1", 250_000) >= 475

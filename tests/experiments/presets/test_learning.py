"""Small seeded tasks that only correct code can learn, with presets."""

from pathlib import Path

import pytest

import oribi
from oribi.experiments.storage.run_folder import read_reports
from support import AGENTS, command
from toy_envs import Cue, Mission

QUIET = {"workers": 0, "devices": 1, "quiet": True}


def thorough(*values):
    """Parameters that only `make test-all` tries."""
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def mean_return(agent, env, steps, memory="none", **settings):
    run = oribi.train(agent, env, steps=steps, network=oribi.Network(memory=memory), **QUIET | settings)
    return oribi.evaluate(run.policy, env, 200, greedy=True, env_kwargs=settings.get("env_kwargs")).mean


@pytest.mark.parametrize("name", ["impala", *thorough("a3c", "ppo", "r2d2")])
def test_an_lstm_remembers_a_cue_for_seven_steps(name):
    assert mean_return(type(AGENTS[name])(), Cue, 20_000, "lstm") > 0.95


def test_without_memory_the_cue_task_stays_at_chance():
    assert 0.38 < mean_return(oribi.Impala(), Cue, 20_000) < 0.62


def test_r2d2_learns_first_steps_under_a_burn_in():
    assert mean_return(oribi.R2D2(burn_in=4), Cue, 6_000, "lstm", env_kwargs={"delay": 0}) > 0.95


@pytest.mark.thorough
def test_a_mission_string_alone_can_decide_the_action():
    assert mean_return(oribi.Impala(), Mission, 20_000) > 0.95


@pytest.mark.parametrize(
    "words",
    [
        "impala --env CartPole-v1 --steps 250_000",
        *thorough("ppo --env CartPole-v1 --steps 300_000"),
    ],
    ids=["impala", "ppo"],
)
def test_the_command_solves_cartpole_with_xlas_optimisations_on(words, as_users_run_it):
    trained = command("train", *words.split(), "--out", "run", "--evaluate-every", "1e6", "--evaluation-episodes", "20")
    assert trained.returncode == 0, trained.stderr
    assert read_reports(Path("run"))[-1]["evaluation_return"] >= 475

"""Whole runs on several tasks, on vector envs and on games of several players."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from gymnasium.vector import SyncVectorEnv

import oribi
from odd_envs import Plain, Relay
from oribi.experiments import cli
from support import AGENTS, experiment, train
from toy_envs import Sampler

TASKS = ["odd_envs:Plain", "odd_envs:rich"]


def test_several_tasks_are_logged_evaluated_resumed_and_reported_each_by_itself(capsys):
    train("impala", TASKS, 60, out="runs/both")
    last = train("impala", ",".join(TASKS), 120, out="runs/both", evaluate_every=120, evaluation_episodes=2).metrics[-1]
    for kind in ("episode_return", "evaluation_return"):
        assert [last[kind], *(last[f"{kind}/{task}"] for task in TASKS)] == [27.5, 5, 50]
    games = list(csv.DictReader(Path("runs/both/episodes/host-0.csv").read_text().splitlines()))
    assert {(game["env"], game["task"], game["return"]) for game in games} == {
        ("0", "0", "5"), ("1", "1", "50"), ("2", "0", "5"), ("3", "1", "50"),
    }  # fmt: skip

    cli.run(["eval", "runs", "--episodes", "2", "--json"])
    by_task = json.loads(capsys.readouterr().out)["tasks"]
    assert {task: games["returns"] for task, games in by_task.items()} == {TASKS[0]: [5, 5], TASKS[1]: [50, 50]}
    assert oribi.evaluate(oribi.load("runs/both"), TASKS[1], 2).returns == [50, 50]
    for metric in ("episode_return", "evaluation_return", "stored_evaluation"):
        rows = oribi.report("runs", metric=metric)["scores"]
        assert [(row["task"], row["score"]) for row in rows] == [(TASKS[0], 5), (TASKS[1], 50)]


def test_a_vector_env_trains_as_its_single_envs_do():
    vector_env = SyncVectorEnv([Sampler] * 4, autoreset_mode="SameStep")
    vector, single = (train("impala", env, 60) for env in (vector_env, Sampler))
    assert vector.metrics[-1]["episodes"] == single.metrics[-1]["episodes"] > 0
    assert vector.metrics[-1]["episode_return"] == single.metrics[-1]["episode_return"]


def test_players_share_a_policy_and_only_their_own_steps_count():
    last = train("impala", lambda: Relay(((0, 2), (0, 4)), (3, 3)), 48).metrics[-1]
    assert (last["episodes"], last["episode_length"]) == (16, 3)


def test_actors_get_whole_objects(caplog):
    layout = experiment(AGENTS["impala"], Relay, initialize=False, num_envs=8, actors=2).layout
    assert [envs.tolist() for envs in layout.actor_envs] == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]
    assert "num_envs=8 is raised to 9" in caplog.text


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (SyncVectorEnv([Plain] * 2), {}, "made already, so num_envs must be 2"),
        (SyncVectorEnv([Plain] * 4), {"actors": 2}, "Lower actors"),
        (SyncVectorEnv([Plain] * 4), {"evaluate_every": 10}, "Give a function that makes it"),
        (SyncVectorEnv([Plain] * 4), {"env_kwargs": {"pay": 2}}, "env_kwargs cannot change"),
        (lambda: SyncVectorEnv([Plain] * 3), {}, "num_envs=4 cannot be made of .* a vector env of 3"),
    ],
)
def test_settings_that_a_vector_env_cannot_meet_are_refused(env, settings, message):
    with pytest.raises(oribi.OribiError, match=message):
        train("impala", env, **settings)


def test_check_names_the_tasks_in_which_actions_have_no_effect(capsys, monkeypatch):
    monkeypatch.setattr("oribi.experiments.check._MOST_STEPS", 20)
    cli.run(
        [
            "check",
            "impala",
            "--env",
            "odd_envs:Plain",
            "odd_envs:Heeding",
            "--workers",
            "0",
            "--wrappers",
            "odd_envs:Scaled",
        ]
    )
    printed = capsys.readouterr().out
    assert "the actions have no effect in odd_envs:Plain: " in printed
    assert "random policy on odd_envs:Plain    return 10.00 and length 5.0" in printed


def test_check_plays_whole_games_after_a_first_step_that_compiles_for_long(capsys, monkeypatch):
    clock, step = SimpleNamespace(monotonic=lambda: 0.0), Plain.step

    def late_step(env, action):
        clock.monotonic = lambda: 3600.0
        return step(env, action)

    monkeypatch.setattr("oribi.experiments.check.time", clock)
    monkeypatch.setattr(Plain, "step", late_step)
    cli.run(["check", "impala", "--env", "odd_envs:Plain", "--workers", "0"])
    assert "return 5.00 and length 5.0" in capsys.readouterr().out

"""A given setting that cannot act is refused, unless it asks for nothing or the user has switched its part off."""

import json
from pathlib import Path

import pytest
from resolving import examined, resolved

import oribi
from oribi.experiments import cli
from oribi.experiments.resolve import check_idle_settings
from support import AGENTS, experiment, small_network, train
from toy_envs import Sampler


def warnings(kind=oribi.Impala, env="CartPole-v1", **settings):
    agent, network = (
        {name: settings.pop(name) for name in list(settings) if name in each.model_fields}
        for each in (kind, oribi.Network)
    )
    return list(check_idle_settings(*resolved(kind(**agent), env, network, **settings), examined(env)[1], {}, ()))


R2D2 = {"kind": oribi.R2D2}


@pytest.mark.parametrize(
    ("setting", "context", "remedy"),
    [
        ({"memory_size": 8}, {}, {"memory": "lstm"}),
        ({"memory_window": 8}, R2D2 | {"preset": "paper"}, {"memory": "attention"}),
        ({"trust_region": 0.1}, {}, {"replay_fraction": 0.5}),
        ({"replay_capacity": 50_000}, {}, {"replay_fraction": 0.5}),
        ({"replay_fraction": 0.01}, {}, {"batch_size": 128}),
        ({"burn_in": 2}, R2D2, {"memory": "lstm"}),
        ({"learning_rate_hold": 0.5}, R2D2 | {"env": "Pong-v5"}, {"anneal_learning_rate": True}),
        ({"initial_log_std": 0.0}, {"env": "Pendulum-v1", "kind": oribi.SAC}, {"kind": oribi.PPO}),
        ({"torso": "deep"}, {}, {"env": "Pong-v5"}),
        ({"convolutions": [[8, 3, 1]]}, {}, {"env": "Pong-v5"}),
        ({"checkpoint_seconds": 0}, {}, {"out": "run"}),
        ({"evaluation_episodes": 3}, {}, {"evaluate_every": 100}),
        ({"ray_address": "auto"}, {}, {"remote_actors": 1}),
        ({"init_partial": True}, {}, {"init_from": "run"}),
        ({"init_checkpoint": "best"}, {"init_from": {"weights": {}}}, {"init_from": "run"}),
    ],
    ids=lambda value: " ".join(value),
)
def test_it_is_refused_and_the_remedy_works(setting, context, remedy):
    (name,) = setting
    with pytest.raises(oribi.OribiError, match=f"{name} has no effect .* or leave {name} out"):
        warnings(**context | setting)
    assert warnings(**context | setting | remedy) == warnings(**context) == []


def test_values_that_ask_for_nothing_pass_in_silence():
    nothing = {"burn_in": 0, "stored_state": False, "normalize_images": False, "init_partial": False}
    assert warnings(**R2D2 | nothing, checkpoint_replay=False, ray_address=None) == []


@pytest.mark.parametrize("kind", [oribi.Impala, oribi.R2D2])
def test_all_the_settings_of_a_run_can_be_given_again(kind):
    _, (agent, network, _) = resolved(kind())
    warned = warnings(kind, **dict(agent) | dict(network))
    assert "network.memory_size" in warned and "network.initial_log_std" not in warned


def test_a_part_that_the_user_switched_off_and_a_limit_get_warnings():
    assert warnings(**R2D2, memory="none", burn_in=2, memory_size=8) == ["agent.burn_in", "network.memory_size"]
    assert warnings(env="Pendulum-v1", lean_steps=9, normalize_images=True) == [
        "agent.lean_steps",
        "network.normalize_images",
    ]
    assert warnings(replay_fraction=0, trust_region=0.1) == ["agent.trust_region"]
    assert warnings(memory="lstm", memory_layers=2, remote_timeout=5) == ["network.memory_layers", "run.remote_timeout"]


def test_a_stored_run_resumes_with_what_it_began_with_but_takes_no_newer_setting(caplog):
    train("impala", Sampler, 20, small_network(memory="none", memory_size=8), out="run")
    caplog.clear()
    experiment(AGENTS["impala"], Sampler, small_network(memory_size=8), out="run")
    assert "memory_size has no effect" in caplog.text
    with pytest.raises(oribi.OribiError, match="evaluation_episodes has no effect"):
        experiment(AGENTS["impala"], Sampler, out="run", evaluation_episodes=3)
    record = json.loads(Path("run/settings.json").read_text())
    del record["agent"]["c_bar"]
    Path("run/settings.json").write_text(json.dumps(record))
    assert experiment(AGENTS["impala"].replace(c_bar=1.0), Sampler, out="run").config.agent.c_bar == 1
    with pytest.raises(oribi.OribiError, match="older than the setting c_bar"):
        experiment(AGENTS["impala"].replace(c_bar=0.5), Sampler, out="run")


@pytest.mark.thorough
def test_check_takes_the_settings_of_a_folder_that_train_would_choose():
    assert cli.run(["check", "a3c", "--env", "toy_envs:Sampler", "--workers", "0", "--checkpoint-seconds", "5"]) == 0

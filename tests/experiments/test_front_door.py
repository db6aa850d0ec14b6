import asyncio
import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal
from tensorboardX.proto import event_pb2

import oribi
from custom_modules import CountingCell, Head, Torso
from oribi.envs.lookup import find_env
from oribi.experiments.presets import PRESETS, env_family, read_preset
from oribi.experiments.settings.run import RunSettings
from oribi.settings import fill_in
from support import AGENTS, experiment, flat, small_network, train
from toy_envs import Counter, Sampler


def test_a_run_writes_the_same_metrics_as_lines_and_as_events():
    run = train("impala", "CartPole-v1", 500, out="run", evaluate_every=250, evaluation_episodes=2)
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert lines == run.metrics
    assert set(lines[-1]) >= {
        *(
            "step",
            "seconds",
            "steps_per_second",
            "episode_return",
            "evaluation_return",
            "loss",
            "policy_loss",
            "value_loss",
        ),
        *("entropy", "importance_ratio", "policy_lag", "explained_variance", "actor_wait", "learner_wait"),
    }
    assert sum("evaluation_return" in line for line in lines) == 2
    records, events = next(Path("run/tensorboard").iterdir()).read_bytes(), []
    while records:
        (size,) = struct.unpack("<Q", records[:8])
        events.append(event_pb2.Event.FromString(records[12 : 12 + size]))
        records = records[16 + size :]
    last = {value.tag: value.simple_value for value in events[-1].summary.value} | {"step": events[-1].step}
    assert last == pytest.approx(lines[-1], rel=1e-5)
    assert json.loads(Path("run/settings.json").read_text())["agent"]["discount"] == 0.997  # from the preset


def test_evaluating_during_training_changes_nothing_that_is_learned():
    plain, evaluated = train("impala", Sampler), train("impala", Sampler, evaluate_every=30, evaluation_episodes=2)
    assert_array_equal(flat(evaluated.policy.params), flat(plain.policy.params))


def test_a_policy_loads_in_a_process_that_has_one_device_and_no_env():
    class Unimportable(Sampler):
        pass

    network = oribi.Network(torso=Torso((5, 6), nn.tanh), memory=CountingCell(), head=lambda n: Head(n, squeeze=True))
    policy = train("impala", Unimportable, network=network, devices=4, out="run").policy
    policy.act([0.5, -0.5])
    script = (
        "import pickle, subprocess, jax, oribi; oribi.load; import orbax.checkpoint;"
        "pickle.loads = pickle.load = subprocess.Popen = None;"
        "p = oribi.load('run'); p.act([0.5, -0.5]); print(jax.device_count(), p.value, p.memory['age'])"
    )
    devices, value, age = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (int(devices), float(value), int(age)) == (1, pytest.approx(float(policy.value), rel=1e-5), 101)


def test_a_module_that_cannot_be_rebuilt_is_asked_for_and_only_flax_classes_are_called():
    network = oribi.Network(torso=Torso(activation=lambda x: x * 2))
    trained = train("impala", Sampler, network=network, out="run").policy
    with pytest.raises(oribi.OribiError, match=r"torso cannot be rebuilt.*network=oribi.Network\(torso="):
        oribi.load("run")
    assert_array_equal(flat(oribi.load("run", network=network).params), flat(trained.params))

    settings = json.loads(Path("run/settings.json").read_text())
    settings["network"]["torso"] = {"module": "os:mkdir", "fields": {"path": "called"}}
    Path("run/settings.json").write_text(json.dumps(settings))
    with pytest.raises(oribi.OribiError, match="not a Flax module class"):
        oribi.load("run")
    assert not Path("called").exists()


def test_in_a_notebook_an_interrupt_leaves_a_usable_policy(monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)

    class FromACell(Counter):
        def misbehave(self, result):
            os.kill(os.getppid(), signal.SIGINT)

    async def cell():
        run = train("impala", FromACell, 10**9, workers=1, env_kwargs={"at": 40}, out="runs/../relative")
        return run, oribi.load("relative")

    handler = signal.getsignal(signal.SIGTERM)
    run, loaded = asyncio.run(cell())
    assert 0 < run.steps < 1000
    assert run.policy.act({"count": [1]}) in (0, 1)
    assert_array_equal(flat(loaded.params), flat(run.policy.params))
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.fixture(scope="module")
def counter_policy():
    return train("impala", Counter, 20).policy


def test_evaluation_does_not_favour_short_episodes(counter_policy):
    result = oribi.evaluate(counter_policy, lambda index: Counter(limit=[1, 9][index % 2]), episodes=20)
    assert (result.mean, sorted(result.returns), result.capped) == (5, [1] * 10 + [9] * 10, 0)
    assert result.lengths == result.returns


def test_evaluation_stops_at_a_cap_and_says_so(counter_policy, caplog):
    result = oribi.evaluate(counter_policy, Counter, 13, env_kwargs={"limit": None}, max_steps=25)
    assert (result.returns, result.capped) == ([25] * 13, 13)
    assert "13 of 13 episodes were stopped at the cap" in caplog.text


def test_evaluation_repeats_with_its_seed_and_keeps_actions_in_a_narrower_space():
    policy = train("impala", Sampler, 20, env_kwargs={"action_space": spaces.Box(-5, 5, (1,))}).policy
    narrow = {"action_space": spaces.Box(-0.1, 0.1, (1,))}
    first, again, other = (oribi.evaluate(policy, Sampler, 5, seed=seed, env_kwargs=narrow) for seed in (0, 0, 1))
    assert first == again != other
    with pytest.raises(oribi.OribiError, match=r"action was float32 \(1,\).* and is now 3 choices"):
        oribi.evaluate(policy, Sampler)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: oribi.Impala(learning_rat=1), "no setting 'learning_rat'. Did you mean 'learning_rate'"),
        (lambda: oribi.Impala(burn_in=4), "It is a setting of R2D2"),
        (lambda: oribi.Impala(discount=1.5), "discount=1.5 is not valid: it should be less than or equal to 1"),
        (lambda: oribi.Impala(learning_rate=float("nan")), "finite"),
        (lambda: oribi.PPO(epochs=2.5), "epochs=2.5 is not valid"),
        (lambda: oribi.PPO(epochs=True), "whole number"),
        (lambda: setattr(oribi.PPO(), "clip", 1), "frozen"),
        (lambda: oribi.train(oribi.Impala, "CartPole-v1"), r"such as oribi.Impala\(\)"),
        (lambda: train("impala", Sampler, numenvs=2), "Did you mean 'num_envs'"),
        (lambda: train("impala", Sampler, discount=0.9), r"oribi.Impala\(discount="),
        (lambda: train("impala", Sampler, devices=9), "JAX_NUM_CPU_DEVICES=9"),
        (lambda: train("impala", Sampler, actors=9), "more than the 4 env"),
        (lambda: train("impala", Sampler, preset="papers"), "Did you mean 'paper'"),
        (lambda: train(oribi.PPO(batch_size=2, minibatches=3), Sampler), "lower minibatches"),
        (lambda: oribi.load("nowhere"), "no run at .*nowhere, which does not exist"),
    ],
)
def test_bad_input_gets_one_clear_message(attempt, message):
    with pytest.raises(oribi.OribiError, match=message):
        attempt()


def test_presets_fill_only_what_was_left_out():
    built = experiment(oribi.Impala(unroll_length=16, clip_rewards=False), "Pong-v5", oribi.Network(), preset="paper")
    assert (built.config.agent.unroll_length, built.config.agent.clip_rewards, built.config.agent.optimizer) == (
        16,
        False,
        "rmsprop_tf",
    )
    assert (built.model.network.torso, built.source.atari_protocol) == ("deep", "impala")


@pytest.mark.parametrize(
    ("env", "family"),
    [("Acrobot-v1", "vector"), ("Pendulum-v1", "control"), ("Hopper-v4", "locomotion"), ("Alien-v5", "atari")],
)
def test_an_envs_spaces_choose_its_preset(env, family):
    source = find_env(env, {})
    assert env_family(source, source.read_spec(in_process=True)) == family


@pytest.mark.parametrize("name", PRESETS)
def test_every_table_of_a_preset_is_for_an_agent_and_holds_only_valid_settings(name):
    tables = read_preset(name)
    assert {"Agent", "ActorCritic", *(type(agent).__name__ for agent in AGENTS.values())} <= set(tables)
    for title, table in tables.items():
        agent, _, variant = title.partition(" ")
        assert variant in ("", "with memory", "without images")
        resolved = [fill_in(kind(), table) for kind in (getattr(oribi.agents, agent), oribi.Network, RunSettings)]
        assert set(table) <= {setting for group in resolved for setting in group.model_fields_set}


def test_a_setting_whose_part_is_switched_off_is_pointed_out(caplog):
    experiment(AGENTS["r2d2"].replace(burn_in=2), Sampler, small_network(memory_size=8))
    assert "burn_in has no effect without memory" in caplog.text
    assert "memory_size has no effect" in caplog.text

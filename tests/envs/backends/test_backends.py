import functools
import sys

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oribi
from batches import opened, run_steps
from oribi.envs.batched import env_seeds
from oribi.envs.lookup import find_env
from support import train
from toy_envs import UNIT, Corridor, Counter, Sampler


@pytest.mark.parametrize(("backend", "workers"), [("envpool", 1), ("gymnasium", 0), ("gymnasium", 2)])
def test_every_backend_has_the_same_step_convention(backend, workers):
    with opened("CartPole-v1", workers, backend=backend, max_episode_steps=3) as envs:
        steps = run_steps(envs, 7)
    assert [step.first[1] for step in steps] == [1, 0, 0, 0] * 2
    assert [step.reward[1] for step in steps] == [0, 1, 1, 1] * 2
    assert [step.truncated[1] for step in steps] == [step.game_over[1] for step in steps] == [0, 0, 0, 1] * 2
    assert not any(step.terminated.any() for step in steps)
    speeds = [step.observation[1, 1] for step in steps]  # Each push to the left takes about 0.2 off.
    assert np.round(np.array(speeds) / -0.195).tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("env_id", ["MiniGrid-DoorKey-6x6-v0", "BabyAI-GoToRedBallGrey-v0"])
def test_missions_give_the_same_tokens_on_both_backends(env_id):
    with opened(env_id) as pooled, opened(env_id, 1, backend="gymnasium") as python:
        assert not pooled.spec.differences(python.spec)
        missions = pooled.reset().observation["mission"], python.reset().observation["mission"]
    assert_array_equal(*missions)
    assert missions[0][:, :4].all()


@pytest.mark.parametrize(("env_id", "part"), [("LunarLander-v3", "observation"), ("BipedalWalker-v3", "observation")])
def test_envpools_unbounded_floats_may_be_negative(env_id, part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom leaves files where it runs.
    with opened(env_id, count=1) as envs:
        leaf = getattr(envs.spec, part)
    assert np.isneginf(leaf.low).all() and np.isposinf(leaf.high).all()


@pytest.mark.parametrize(
    ("final_info", "mask"),
    [(None, [1, 0]), ({"action_mask": [0, 0]}, [0, 0]), ({}, [1, 1]), ({"action_mask": None}, [1, 1])],
)
def test_a_time_limit_keeps_the_final_states_mask_if_there_is_one(final_info, mask):
    with opened(Corridor, final_info=final_info) as envs:
        last = run_steps(envs, 2)[-1]
    assert last.truncated.all() and last.action_mask.tolist() == [mask] * 2


class OldApi:
    observation_space, action_space = UNIT, gym.spaces.Discrete(2)

    def __init__(self, config):
        self.timed_out = config["timed_out"]

    def reset(self):
        return [0, 0]

    def step(self, action):
        return [1, 1], 1, True, {"TimeLimit.truncated": self.timed_out}


@pytest.mark.parametrize("timed_out", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_the_old_api_and_a_config_dict(timed_out, nested):
    config = {"timed_out": timed_out}
    with opened(OldApi, **{"config": config} if nested else config) as envs:
        last = run_steps(envs, 1)[-1]
    assert (last.terminated[0], last.truncated[0]) == (not timed_out, timed_out)


def test_envs_however_they_are_named(tmp_path):
    (tmp_path / "my_sim.py").write_text(
        "import gymnasium, toy_envs\nShop = toy_envs.Counter\ngymnasium.register('Shop-v0', toy_envs.Counter)"
    )

    class Local(Counter):
        pass

    gym.register("FromAScript-v0", Local)
    for env in [
        "my_sim:Shop",
        "my_sim:Shop-v0",
        "FromAScript-v0",
        lambda limit: Local(limit),
        functools.partial(Local),
    ]:
        with opened(env, workers=1, limit=2) as envs:
            assert run_steps(envs, 2)[-1].truncated.all()


def test_a_factory_may_ask_for_its_index_and_workers_import_no_jax():
    run = train("impala", Counter, 48, workers=2, actors=2, info_keys=["index", "jax"])
    assert {(report["info/index"], report["info/jax"]) for report in run.metrics} == {(1.5, 0)}


def test_no_two_envs_of_any_two_runs_share_a_seed():
    assert len({seed for run in range(10) for seed in env_seeds(range(64), run).values()}) == 640


@pytest.mark.parametrize(("protocol", "actions"), [(None, 6), ("machado", 18), ("dopamine", 6)])
def test_atari_protocols_and_uint8_frames(protocol, actions):
    with opened("Pong-v5", count=1, protocol=protocol) as envs:
        assert (envs.spec.choices, envs.spec.observation.frames) == ((actions,), 4)
        assert envs.reset().observation.dtype == np.uint8


@pytest.mark.parametrize(("protocol", "is_served"), [("envpool", True), ("dopamine", False)])
def test_under_dopamines_protocol_the_agent_has_to_serve_for_itself(protocol, is_served):
    with opened("Breakout-v5", count=1, protocol=protocol) as envs:
        court = np.array([step.observation[0, -1, 45:70] for step in run_steps(envs, 20)])
    assert (court != court[0]).any() == is_served


def test_a_lost_life_ends_the_episode_but_not_the_game():
    with opened("SpaceInvaders-v5", count=1) as envs:
        steps = run_steps(envs, 900)
    end = next(time for time, step in enumerate(steps) if step.game_over[0])
    lives = [time for time, step in enumerate(steps[: end + 1]) if step.terminated[0]]
    assert len(lives) == 3
    assert [time for time, step in enumerate(steps[: end + 2]) if step.first[0]] == [0] + [time + 1 for time in lives]


def test_ale_ids_give_stacked_frames():
    with opened("ALE/Pong-v5", count=1) as envs:
        assert run_steps(envs, 1)[-1].observation.shape == (1, 4, 84, 84)
        assert envs.spec.observation.frames == 4


@pytest.mark.parametrize("env_id", ["HalfCheetah-v4", "FrozenLake-v1", "CheetahRun-v1", "Taxi-v4"])
def test_other_families_train(env_id):
    assert train("impala", env_id, 64, max_restarts=0).metrics[-1]["updates"] >= 4


def test_gymnasium_envs_work_where_envpool_does_not_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool.registration", None)
    assert find_env("CartPole-v1", {}).backend == "gymnasium"
    with pytest.raises(oribi.OribiError, match="envpool's ids are unavailable"):
        find_env("Pong-v5", {})


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("pong-v5", {}, "Did you mean 'Pong-v5'"),
        ("toy_envs:Countr", {}, "Did you mean 'Counter'"),
        ("no_such_module:Env", {}, "cannot be imported"),
        (Counter(), {}, "pass the class"),
        (lambda: None, {}, "no `observation_space`, so it is not an env"),
        (Counter, {"env_kwargs": {"limt": 3}}, "cannot be called with env_kwargs.*limt"),
        (Counter, {"backend": "envpool"}, "envpool cannot run it"),
        ("CartPole-v1", {"env_kwargs": {"max_episode_step": 3}}, "Did you mean 'max_episode_steps'"),
        ("CartPole-v1", {"env_kwargs": {"max_episode_steps": "x"}}, "envpool cannot make"),
        ("CartPole-v1", {"atari_protocol": "r2d2"}, "does not apply"),
        ("CartPole-v1", {"info_keys": ["speed"]}, "no number 'speed'"),
        (Sampler, {"workers": 1, "env_kwargs": {"lengths": (x for x in "")}}, "cannot be sent.*workers=0"),
    ],
)
def test_a_bad_env_gets_one_clear_message(env, settings, message):
    with pytest.raises(oribi.OribiError, match=message):
        train("impala", env, **settings)

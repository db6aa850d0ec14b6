"""A name leads to the user's own env, and a refusal to a way of naming it that works."""

import functools
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import oribi
from batches import column, opened, run_steps
from jax_envs import WALK, OldGymnax
from odd_envs import Plain
from oribi.envs.lookup import find_env
from support import train
from toy_envs import Counter, Sampler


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


def test_workers_get_the_working_directory_only_if_a_module_came_from_it():
    assert find_env("odd_envs:Plain", {}).import_folders == ()
    Path("nearby_wrappers.py").write_text("import gymnasium\nclass Same(gymnasium.Wrapper): pass")
    try:
        with opened(Plain, 1, wrappers=["nearby_wrappers:Same"]) as envs:
            assert column(run_steps(envs, 1), "reward") == [0, 1]
    finally:
        del sys.modules["nearby_wrappers"]


def test_an_id_that_the_user_has_registered_is_not_taken_for_envpools(monkeypatch):
    assert find_env("Maze-v0", {}).backend == find_env("CartPole-v1", {}).backend == "envpool"
    monkeypatch.setitem(gym.registry, "Maze-v0", gym.envs.registration.EnvSpec("Maze-v0", Plain, kwargs={"pay": 7}))
    with opened("Maze-v0") as envs:
        assert column(run_steps(envs, 1), "reward") == [0, 7]
    assert find_env("Maze-v0", {}, "envpool").backend == "envpool"


def test_a_gymnasium_env_is_not_taken_for_a_jax_env_by_the_names_of_its_methods():
    assert find_env(type("Helped", (Plain,), {"step_env": None, "reset_env": None}), {}).backend == "gymnasium"


@pytest.mark.parametrize("make", [lambda: WALK, lambda: OldGymnax(), lambda: (OldGymnax(), OldGymnax.default_params)])
def test_a_function_that_makes_a_jax_env_is_told_its_backend(make):
    with pytest.raises(oribi.OribiError, match="Set backend='jax'"):
        opened(make)
    assert find_env(make, {}, "jax").examine(in_process=True)[1].choices


@pytest.mark.parametrize("env", [Plain, Plain()])
def test_a_python_env_under_a_jax_backend_is_told_to_go_without(env):
    with pytest.raises(oribi.OribiError, match="give its class and no backend"):
        opened(env, backend="gymnax")


def test_a_module_that_lacks_a_package_is_not_said_to_be_missing_itself():
    Path("needy.py").write_text("import absent_package")
    with pytest.raises(oribi.OribiError, match=r"needy\.py:1: .*absent_package"):
        find_env("needy:Env", {})
    with pytest.raises(oribi.OribiError, match="Run from its folder"):
        find_env("absent_package.envs:Env", {})

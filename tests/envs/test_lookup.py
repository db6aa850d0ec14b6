"""A name leads to the user's own env, and a refusal to a way of naming it that works."""

from pathlib import Path

import gymnasium as gym
import pytest

import oribi
from batches import column, opened, run_steps
from jax_envs import WALK, OldGymnax
from odd_envs import Plain
from oribi.envs.lookup import find_env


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

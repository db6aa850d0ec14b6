"""Craftax. It follows gymnax's old interface, with another name for the time limit."""

import dataclasses
from typing import Any

import jax

from oribi.envs.backends.jax.env import JaxEnv
from oribi.envs.backends.jax.suites.gymnax import with_reset_and_spaces
from oribi.envs.backends.jax.suites.shared import with_fields


def ids() -> list[str]:
    """All of the suite's."""
    return [f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")]


def make(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    """The arguments are the env's parameters."""
    from craftax.craftax_env import make_craftax_env_from_name

    return adapt(make_craftax_env_from_name(env_id, auto_reset=False), None, kwargs)


def adapt(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """With the env's default parameters unless others are given."""
    params = with_fields(env.default_params if params is None else params, kwargs)
    unlimited = dataclasses.replace(params, max_timesteps=2**31 - 1)

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        observation, state, reward, _, info = env.step_env(key, state, action, params)
        return state, observation, reward, env.is_terminal(state, unlimited), info

    return dataclasses.replace(with_reset_and_spaces(env, params, step, params.max_timesteps), costly_reset=True)

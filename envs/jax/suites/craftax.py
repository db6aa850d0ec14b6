"""Craftax. It follows gymnax's old interface, with another name for the time limit."""

import dataclasses
from collections.abc import Callable
from typing import Any

from oribi.envs.jax.env import JaxEnv
from oribi.envs.jax.suites.gymnax import Transition, from_gymnax_interface
from oribi.envs.jax.suites.shared import with_fields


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
    return dataclasses.replace(from_gymnax_interface(env, params, _step_env), costly_reset=True)


def _step_env(env: Any, step_env: Callable[..., Any], key: Any, state: Any, action: Any, params: Any) -> Transition:
    observation, state, reward, ended, info = step_env(key, state, action, params)
    unlimited = dataclasses.replace(params, max_timesteps=2**31 - 1)
    is_only_late = env.is_terminal(state, params) & ~env.is_terminal(state, unlimited)
    return observation, state, reward, ended & ~is_only_late, ended, info

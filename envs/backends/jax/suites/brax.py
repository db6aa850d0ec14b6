"""Brax."""

from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from oribi.envs.backends.jax.env import JaxEnv
from oribi.envs.backends.jax.suites.shared import refuse_arguments

_LIMIT, _USUAL_LIMIT = "episode_length", 1000  # as in `brax.envs.create`


def ids() -> list[str]:
    """All of the suite's."""
    from brax import envs

    return list(envs._envs)  # noqa: SLF001 - It has no public list.


def make(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    """The arguments are those of the env's class, and `episode_length`."""
    from brax import envs

    env = envs.get_environment(env_id, **{name: value for name, value in kwargs.items() if name != _LIMIT})
    return adapt(env, None, {_LIMIT: kwargs.get(_LIMIT, _USUAL_LIMIT)})


def adapt(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """Its wrappers are left off, because those of `brax.envs.create` reset by themselves. Their time limit stays."""
    refuse_arguments({name: value for name, value in kwargs.items() if name != _LIMIT})
    limit = kwargs.get(_LIMIT, getattr(env, _LIMIT, _USUAL_LIMIT))
    while type(env).__module__ == "brax.envs.wrappers.training":
        env = env.env

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = env.reset(key)
        return state, state.obs

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done > 0, state.metrics

    def unbounded(shown: Any) -> spaces.Space:
        if isinstance(shown, dict):
            return spaces.Dict({key: unbounded(part) for key, part in shown.items()})
        return spaces.Box(-np.inf, np.inf, shown.shape)

    _, shown = jax.eval_shape(reset, jax.random.PRNGKey(0))
    return JaxEnv(reset, step, unbounded(shown), spaces.Box(-1, 1, (env.action_size,)), limit, costly_reset=True)

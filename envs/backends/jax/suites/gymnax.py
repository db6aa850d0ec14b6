"""gymnax, in both of its interfaces. Before 1.0, `step_env` folds the time limit into `done`."""

import dataclasses
from typing import Any

import jax
from gymnasium import spaces

from oribi.envs.backends.jax.env import JaxEnv
from oribi.envs.backends.jax.suites.shared import box_of, field_names, with_fields

_LIMIT, _NO_LIMIT = "max_steps_in_episode", 2**31 - 1


def ids() -> list[str]:
    """All of the suite's."""
    import gymnax

    return list(gymnax.registered_envs)


def make(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    """An argument is one of the env's parameters if they have its name, and else one of its class."""
    import gymnax

    parameters = field_names(gymnax.make(env_id)[1])
    env, params = gymnax.make(env_id, **{name: value for name, value in kwargs.items() if name not in parameters})
    return adapt(env, params, {name: value for name, value in kwargs.items() if name in parameters})


def adapt(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """With the env's default parameters unless others are given."""
    params = with_fields(getattr(env, "default_params", None) if params is None else params, kwargs)
    folds_the_limit_in = _LIMIT in field_names(params) and not hasattr(env, "is_truncated")

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        observation, next_state, reward, ended, info = env.step_env(key, state, action, params)
        if folds_the_limit_in:  # The limit may shape the step too, so only the flag is taken from a step without it.
            ended &= env.step_env(key, state, action, dataclasses.replace(params, **{_LIMIT: _NO_LIMIT}))[3]
        elif hasattr(env, "is_truncated"):
            info = info | {"truncated": env.is_truncated(next_state, params)}
        return next_state, observation, reward, ended, info

    limit = int(getattr(params, _LIMIT)) if folds_the_limit_in else None
    return with_reset_and_spaces(env, params, step, limit)


def with_reset_and_spaces(env: Any, params: Any, step: Any, max_steps: int | None) -> JaxEnv:
    """The rest of an env that follows gymnax's interface."""

    def reset(key: jax.Array) -> tuple[Any, Any]:
        observation, state = env.reset_env(key, params)
        return state, observation

    _, shown = jax.eval_shape(reset, jax.random.PRNGKey(0))
    observation_space, action_space = _convert(env.observation_space(params), shown), _convert(env.action_space(params))
    return JaxEnv(reset, step, observation_space, action_space, max_steps)


def _convert(space: Any, shown: Any = None) -> spaces.Space:
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _convert(part, shown and shown[key]) for key, part in space.spaces.items()})
    if hasattr(space, "spaces"):
        return spaces.Tuple([_convert(part, shown and shown[index]) for index, part in enumerate(space.spaces)])
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if shown is None:
        shape = (space.shape,) if isinstance(space.shape, int) else space.shape
        shown = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(space.dtype))
    return box_of(shown, space.low, space.high)

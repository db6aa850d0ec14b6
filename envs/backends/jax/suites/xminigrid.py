"""XLand-MiniGrid."""

from typing import Any

import jax
from gymnasium import spaces

from oribi.envs.backends.jax.env import JaxEnv
from oribi.envs.backends.jax.suites.shared import box_of, with_fields

_LAST_SYMBOL = 15  # Its tiles and its colours both number fewer.


def ids() -> list[str]:
    """All of the suite's."""
    import xminigrid

    return list(xminigrid.registered_environments())


def make(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    """The arguments are the env's parameters."""
    import xminigrid

    env, params = xminigrid.make(env_id)
    return adapt(env, params, kwargs)


def adapt(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """With the env's default parameters unless others are given."""
    params = with_fields(env.default_params() if params is None else params, kwargs)

    def reset(key: jax.Array) -> tuple[Any, Any]:
        timestep = env.reset(params, key)
        return timestep, timestep.observation

    def step(key: jax.Array, timestep: Any, action: Any) -> tuple[Any, ...]:
        timestep = env.step(params, timestep, action)
        return timestep, timestep.observation, timestep.reward, timestep.discount == 0, {"truncated": timestep.last()}

    def space_of(shown: Any) -> spaces.Space:
        if isinstance(shown, dict):  # as from the suite's wrappers
            return spaces.Dict({key: space_of(part) for key, part in shown.items()})
        is_a_view = shown.shape == (params.view_size, params.view_size, 2)
        return box_of(shown, 0, _LAST_SYMBOL) if is_a_view else box_of(shown)

    _, shown = jax.eval_shape(reset, jax.random.PRNGKey(0))
    return JaxEnv(reset, step, space_of(shown), spaces.Discrete(int(env.num_actions(params))), costly_reset=True)

"""Brax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from oribi.envs.introspection import class_names
from oribi.envs.jax.env import JaxEnv, copy_of, is_from, jax_layers, rewrapped, without_resets_and_batches
from oribi.envs.jax.suites.shared import refuse_arguments

_LIMIT, _USUAL_LIMIT = "episode_length", 1000  # as in `brax.envs.create`


def ids() -> list[str]:
    """All of the suite's."""
    from brax import envs

    return list(envs._envs)  # noqa: SLF001 - It has no public list.


def make(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    """The arguments are those of the env's class, `episode_length` and `action_repeat`."""
    from brax import envs

    limit = kwargs.get(_LIMIT, _USUAL_LIMIT) or 2**31 - 1  # Without a limit, Brax would drop the repeat too.
    return adapt(envs.create(env_id, **kwargs | {_LIMIT: limit}), None, {})


def adapt(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """An env under any wrappers. Without one that counts steps, its time limit is that of `brax.envs.create`."""
    env = rewrapped(without_resets_and_batches(env, "brax", "AutoResetWrapper", "VmapWrapper", "EvalWrapper"), _unbatch)
    limit = kwargs.get(_LIMIT, getattr(env, _LIMIT, _USUAL_LIMIT))
    if is_from(env, "brax", "EpisodeWrapper") and env.action_repeat == 1:
        env = env.env  # Oribi's own count does the same with less state.
    counts_steps = any("brax.EpisodeWrapper" in class_names(layer) for layer in jax_layers(env))
    refuse_arguments({name: value for name, value in kwargs.items() if counts_steps or name != _LIMIT})

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = env.reset(key)
        return state, state.obs

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        state = env.step(state, action)
        truncated = getattr(state, "info", {}).get("truncation", 0) > 0
        terminated = jnp.where(truncated, False, state.done > 0)
        return state, state.obs, state.reward, terminated, {**state.metrics, "truncated": truncated}

    def unbounded(shown: Any) -> spaces.Space:
        if isinstance(shown, dict):
            return spaces.Dict({key: unbounded(part) for key, part in shown.items()})
        return spaces.Box(-np.inf, np.inf, shown.shape)

    _, shown = jax.eval_shape(reset, jax.random.PRNGKey(0))
    actions = spaces.Box(-1, 1, (env.action_size,))
    return JaxEnv(reset, step, unbounded(shown), actions, None if counts_steps else limit, costly_reset=True)


def _unbatch(layer: Any) -> Any:
    """In place of Brax's batch of randomised systems, one env that draws one of those systems for each episode."""
    if not is_from(layer, "brax", "DomainRandomizationVmapWrapper"):
        return layer
    systems, axes = layer._sys_v, layer._in_axes  # noqa: SLF001 - It has no public way to them.
    count = jax.eval_shape(jax.vmap(lambda system: 0, (axes,)), systems).size

    def env_with(index: jax.Array) -> Any:
        def take(axis: int | None, part: Any) -> Any:
            return part if axis is None else jax.tree.map(lambda x: jnp.take(x, index, axis), part)

        system = jax.tree.map(take, axes, systems, is_leaf=lambda axis: axis is None)
        return rewrapped(layer.env, lambda inner: copy_of(inner, sys=system) if inner is layer.unwrapped else inner)

    class Randomized(type(layer)):  # type: ignore[misc]
        def reset(self, rng: jax.Array) -> Any:
            choosing, resetting = jax.random.split(rng)
            index = jax.random.randint(choosing, (), 0, count)
            state = env_with(index).reset(resetting)
            return state.replace(info=state.info | {"system": index})

        def step(self, state: Any, action: Any) -> Any:
            return env_with(state.info["system"]).step(state, action)

    return copy_of(layer, Randomized)

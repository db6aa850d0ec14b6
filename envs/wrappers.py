"""Refusing wrappers that normalise with running statistics, which are not saved with a policy.

A user's wrappers, on any env. Those for single envs also fit a batch, and those for vector envs a single env.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from oribi.envs.introspection import layers
from oribi.errors import OribiError, first_line

# The setting that replaces such a wrapper, by the attribute in which gymnasium's wrappers keep their statistics.
_SETTINGS = {
    "obs_rms": ("NormalizeObservation", "the network's normalize_observations (normalize_images for pixels)"),
    "return_rms": ("NormalizeReward", "the agent's normalize_rewards"),
}


def refuse_running_statistics(env: Any) -> None:
    """Raises if the env, or any env inside it, has such a wrapper whose statistics are not frozen."""
    found = {name for layer in _nested_envs(env, set()) for name in _SETTINGS if _keeps_updating(layer, name)}
    if found:
        wrappers, settings = zip(*(_SETTINGS[name] for name in sorted(found)), strict=True)
        raise OribiError(
            f"it is wrapped in {' and '.join(wrappers)}, whose running statistics are not saved, so a run that is "
            "evaluated, loaded or resumed would see other numbers than it was trained on. Remove the wrapper and set "
            f"{' and '.join(settings)}. Or give the wrapper fixed statistics, and set its update_running_mean to False."
        )


def _keeps_updating(layer: Any, statistics: str) -> bool:
    if isinstance(layer, AsyncVectorEnv):  # Its envs live in other processes.
        return all(layer.call("has_wrapper_attr", statistics)) and (
            not all(layer.call("has_wrapper_attr", "update_running_mean")) or any(layer.get_attr("update_running_mean"))
        )
    return getattr(layer, "__dict__", {}).get(statistics) is not None and getattr(layer, "update_running_mean", True)


def _nested_envs(env: Any, seen: set[int]) -> Iterator[Any]:
    """The env's layers, and those of every env that a layer holds in an attribute, alone or in a list."""
    for layer in layers(env):
        if id(layer) in seen:
            return
        seen.add(id(layer))
        yield layer
        for value in getattr(layer, "__dict__", {}).values():
            held = value if isinstance(value, list | tuple) and value else [value]
            if isinstance(held[0], gymnasium.Env | VectorEnv):
                for inner in held:
                    yield from _nested_envs(inner, seen)


Wrapper = Callable[[Any], Any]


def name_of(thing: Any) -> str:
    """The import path of a class or function, also from inside a partial."""
    named = thing.func if isinstance(thing, functools.partial) else thing
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"


def is_vector_wrapper(wrapper: Wrapper) -> bool:
    """Only a class shows what it is for. A function is taken to wrap a single env."""
    named = wrapper.func if isinstance(wrapper, functools.partial) else wrapper
    return isinstance(named, type) and issubclass(named, gymnasium.vector.VectorEnv)


def wrap_one(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    """Applies each to the result of the one before."""
    for wrapper in wrappers:
        try:
            wrapped = wrapper(env)
        except (AssertionError, TypeError) as error:
            raise OribiError(
                f"the wrapper {name_of(wrapper)} cannot be applied to a {type(env).__name__}: "
                f"{first_line(error) or repr(error)}. A wrapper is called with the env alone, so bind other arguments "
                "with functools.partial. Give a vector wrapper as its class or a partial, and not inside a function."
            ) from error
        if not hasattr(wrapped, "step"):
            raise OribiError(f"the wrapper {name_of(wrapper)} returned {wrapped!r}. Return the wrapped env.")
        env = wrapped
    return env


def wrap_vector(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    """For a vector env that resets on the next step, as the result does too."""
    for for_vectors, group in itertools.groupby(wrappers, is_vector_wrapper):
        from oribi.envs.vector.each_wrapped import EachWrapped  # Only a run with wrappers needs greenlet.

        wrap = functools.partial(wrap_one, wrappers=list(group))
        env = wrap(env) if for_vectors else EachWrapped(env, wrap)
    return env

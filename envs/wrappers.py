"""The user's wrappers: applying them, looking through them, and refusing those whose state a run would lose.

Wrappers for single envs and for vector envs both fit any env. `vector/each_wrapped.py` puts the first kind on a vector
env, and a single env becomes a vector env of one for the second kind.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from oribi.errors import OribiError, first_line, suggestion

Wrapper = Callable[[Any], Any]
_MOST_LAYERS = 100  # An object may answer to any name with another of its kind.
# The setting that replaces such a wrapper, by the attribute in which gymnasium's wrappers keep their statistics.
_SETTINGS = {
    "obs_rms": ("NormalizeObservation", "the network's normalize_observations (normalize_images for pixels)"),
    "return_rms": ("NormalizeReward", "the agent's normalize_rewards"),
}


def wrap_one(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    """Applies the wrappers to the env as it is, innermost first."""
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
    """Applies wrappers of either kind to a vector env that resets on the next step. The result resets likewise."""
    for for_vectors, group in itertools.groupby(wrappers, is_vector_wrapper):
        from oribi.envs.vector.each_wrapped import EachWrapped  # Only a run with wrappers needs greenlet.

        wrap = functools.partial(wrap_one, wrappers=list(group))
        env = wrap(env) if for_vectors else EachWrapped(env, wrap)
    return env


def is_vector_wrapper(wrapper: Wrapper) -> bool:
    """Whether a wrapper is for vector envs. Only a class shows that, so a function is taken to wrap a single env."""
    named = wrapper.func if isinstance(wrapper, functools.partial) else wrapper
    return isinstance(named, type) and issubclass(named, gymnasium.vector.VectorEnv)


def refuse_running_statistics(env: Any) -> None:
    """Raises if the env, or any env inside it, has a wrapper that normalises with running statistics."""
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


def layers(env: Any) -> Iterator[Any]:
    """Yields the env and each env that it wraps, from the outside in."""
    for _ in range(_MOST_LAYERS):
        yield env
        inner = getattr(env, "__dict__", {}).get("env")
        if inner is env or not hasattr(inner, "step"):
            return
        env = inner


def innermost(env: Any) -> Any:
    """The env without any of its wrappers."""
    *_, last = layers(env)
    return last


def vector_core(env: Any) -> Any:
    """The env under gymnasium's vector wrappers. Other holders are not unwrapped, as they may use an env in any way."""
    return next((layer for layer in layers(env) if not isinstance(layer, VectorWrapper)), env)


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer of the env that has an attribute of that name, or None."""
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def class_names(env: Any) -> set[str]:
    """The env's class and its bases as "package.Class", which tell its API without importing any package."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(env).__mro__}


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """Whether the function can be called with that keyword."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a method on the outermost layer of the env that has it."""
    owner = owner_of(env, name)
    if owner is None:
        raise no_such_method(name, [known for layer in layers(env) for known in dir(layer)])
    method = getattr(owner, name)
    if not callable(method):
        raise OribiError(f"its {name} is not a method, so it cannot be called.")
    return method(*args, **kwargs)


def no_such_method(name: str, known: list[str]) -> OribiError:
    """The error for a missing method, which suggests the nearest of the known names."""
    return OribiError(f"it has no method {name!r}.{suggestion(name, known)}")


def name_of(thing: Any) -> str:
    """The import path of a class or function, also from inside a partial."""
    named = thing.func if isinstance(thing, functools.partial) else thing
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"

"""A user's wrappers, on any env. Those for single envs also fit a batch, and those for vector envs a single env."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from oribi.errors import OribiError, first_line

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

"""Methods of a vector env, or of the single envs inside it."""

from collections.abc import Callable
from typing import Any

from oribi.envs.introspection import call_method, find_mask_method, layers, no_such_method, owner_of
from oribi.envs.spaces.masks import MASK_NAMES, Offer


def call_each(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A result for each env. A method of the vector env itself is called once, and all rows get its result."""
    if owner_of(env, name) is not None:
        return [call_method(env, name, args, kwargs)] * env.num_envs
    holder = _holder_of_envs_with(env, name)
    if holder is None:
        raise no_such_method(name, dir(env))
    return list(holder.call(name, *args, **kwargs))


def find_mask_methods(env: Any) -> Callable[[], Offer] | None:
    """A way to ask for the masks of all envs, if the vector env or those inside it have a method for that."""
    for name in MASK_NAMES:
        if holder := _holder_of_envs_with(env, name):
            return lambda: Offer(f"{name}()", name, tuple(holder.call(name)))
    return find_mask_method(env)


def _holder_of_envs_with(env: Any, name: str) -> Any:
    """The layer whose `call` reaches single envs with that attribute. An unknown name would end gymnasium's workers."""
    for layer in layers(env):
        if callable(getattr(type(layer), "call", None)):
            try:
                if all(layer.call("has_wrapper_attr", name)):
                    return layer
            except (AttributeError, NotImplementedError):
                continue
    return None

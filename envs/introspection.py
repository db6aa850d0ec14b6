"""Looking into an env that may lie under wrappers."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import VectorWrapper

from oribi.envs.masks import LIST_NAMES, MASK_NAMES, Offer
from oribi.errors import OribiError, suggestion

_MOST_LAYERS = 100  # An object may answer to any name with another of its kind.


def layers(env: Any) -> Iterator[Any]:
    """The env, and each env that it wraps, from the outside in."""
    for _ in range(_MOST_LAYERS):
        yield env
        inner = getattr(env, "__dict__", {}).get("env")
        if inner is env or not hasattr(inner, "step"):
            return
        env = inner


def innermost(env: Any) -> Any:
    """What is left without any wrappers."""
    *_, last = layers(env)
    return last


def vector_core(env: Any) -> Any:
    """What lies under gymnasium's vector wrappers. Any other object may do as it likes with an env that it holds."""
    return next((layer for layer in layers(env) if not isinstance(layer, VectorWrapper)), env)


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has such an attribute, or None."""
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def class_names(env: Any) -> set[str]:
    """Its class and all bases as "package.Class". Telling kinds by these spares the import of their packages."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(env).__mro__}


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """Whether it can be called with that keyword."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls it on the outermost layer that has it."""
    owner = owner_of(env, name)
    if owner is None:
        raise no_such_method(name, [known for layer in layers(env) for known in dir(layer)])
    method = getattr(owner, name)
    if not callable(method):
        raise OribiError(f"its {name} is not a method, so it cannot be called.")
    return method(*args, **kwargs)


def no_such_method(name: str, known: list[str]) -> OribiError:
    """The refusal, with the nearest of the known names."""
    return OribiError(f"it has no method {name!r}.{suggestion(name, known)}")


def find_mask_method(env: Any) -> Callable[[], Offer] | None:
    """A way to ask the env for its mask, if it has a method such as sb3-contrib's `action_masks`, or an attribute."""
    for name in (*MASK_NAMES, *LIST_NAMES):
        owner = owner_of(env, name)
        if owner is None:
            continue
        found = getattr(owner, name)
        if callable(found) and _works_without_arguments(found):
            return lambda: Offer(f"{name}()", name, found())
        # An attribute with a list's name is more often the fixed meaning of each action than a choice among them.
        if not callable(found) and name in MASK_NAMES:
            return lambda: Offer(f"the attribute {name}", name, getattr(owner, name))
    return None


def _works_without_arguments(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        pass
    try:
        method()
    except NotImplementedError:
        return False
    return True

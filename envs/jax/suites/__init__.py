"""The suites of JAX envs. Each has a file here with its name, which is imported when it is used.

A file has `ids()`, `make(env_id, kwargs)` and `adapt(env, params, kwargs)`. The last two return a `JaxEnv`.
"""

import importlib
import importlib.util
from types import ModuleType
from typing import Any

import gymnasium

from oribi.envs.jax.env import jax_layers
from oribi.errors import OribiError

# Each by the attributes that its envs have, in the order in which they are tried.
SUITES = {
    "craftax": ("step_env", "reset_env", "default_static_params"),
    "gymnax": ("step_env", "reset_env"),
    "jumanji": ("step", "observation_spec", "discount_spec", "animate"),
    "xminigrid": ("step", "observation_shape", "default_params"),
    "brax": ("step", "observation_size", "action_size", "backend"),
}


def suite_of(env: Any) -> str | None:
    """The suite whose interface an env or its class follows, whether or not that suite is installed."""
    for layer in jax_layers(env):
        kind = layer if isinstance(layer, type) else type(layer)
        if issubclass(kind, gymnasium.Env | gymnasium.vector.VectorEnv):
            break
        members = set(dir(layer))
        if suite := next((name for name, needed in SUITES.items() if members.issuperset(needed)), None):
            return suite
        if not hasattr(kind, "__getattr__"):  # gymnax's wrappers have the members only by passing them on.
            break
    return None


def load(name: str) -> ModuleType:
    """The suite's file."""
    return importlib.import_module(f"{__name__}.{name}")


def require(name: str) -> None:
    """Raises if the suite is not installed. It imports nothing, since some suites start JAX as they load."""
    if importlib.util.find_spec(name) is None:
        raise OribiError(f"backend={name!r} needs a package that is not installed. Install Oribi's extra `{name}`.")

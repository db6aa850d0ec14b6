"""Making one copy of a Python env, from the user's class or function or from gymnasium's registry.

Each copy gets its index if it asks for one, and its own copy of the arguments, so that no two envs share state.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import random
from collections.abc import Callable
from multiprocessing.managers import BaseProxy
from typing import Any

import gymnasium
import numpy as np

from oribi.envs.wrappers import takes_keyword
from oribi.errors import OribiError

_CONFIG_NAMES = ("config", "env_config", "cfg")
_INDEX_NAMES = ("index", "env_index")
_LARGEST_COPIED_ARRAY = 2**24  # in bytes. Copies share a larger one, such as a data set, and cannot write to it.
# Packages that register their ids when imported, by the prefix of those ids.
_PACKAGES = {
    "ALE/": "ale_py",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
    "popgym-": "popgym",
    "dm_control/": "shimmy",
    "bsuite/": "shimmy",
}
# Packages whose envs envpool has rewritten under the same ids.
_PORTED = (
    "ale_py", "gym", "gymnasium", "gymnasium_robotics", "highway_env", "marlgrid", "metaworld", "minigrid", "myosuite",
    "shimmy", "vizdoom",
)  # fmt: skip


def construct(factory: Callable[..., Any], kwargs: dict[str, Any], index: int, rows: int, render: bool = False) -> Any:
    """Makes the env with that index by calling a class or a function in the way that its signature asks for.

    `rows` is the number of rows that are still to be filled, which becomes the size of a vector env that takes one.
    """
    factory, kwargs = own_arguments(factory, index), own_copy(kwargs, index)
    signature = inspect.signature(factory)
    parameters = signature.parameters
    config_name = next((name for name in _CONFIG_NAMES if name in parameters), None)
    if config_name and config_name not in kwargs:
        named = {name: value for name, value in kwargs.items() if name in parameters}
        config = {name: value for name, value in kwargs.items() if name not in parameters}
        default = parameters[config_name].default
        has_own_default = default is not inspect.Parameter.empty and default is not None
        kwargs = named | {config_name: own_copy(default, index) if has_own_default and not config else config}
    kwargs = _index_arguments(factory, index) | kwargs
    if _leaves_size_open(factory):
        kwargs = {"num_envs": rows} | kwargs
    if render and takes_keyword(factory, "render_mode"):
        kwargs |= {"render_mode": "rgb_array"}
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise OribiError(f"it cannot be called with env_kwargs={kwargs}: {error}.") from None
    return factory(**kwargs)


def _index_arguments(factory: Callable[..., Any], index: int) -> dict[str, int]:
    """The keywords by which a factory asks for the env's index."""
    return {name: index for name in _INDEX_NAMES if name in inspect.signature(factory).parameters}


def _leaves_size_open(factory: Callable[..., Any]) -> bool:
    """Whether Oribi sets `num_envs`. A function's default is the user's choice, but a vector env class's is not."""
    size = inspect.signature(factory).parameters.get("num_envs")
    is_vector_class = isinstance(factory, type) and issubclass(factory, gymnasium.vector.VectorEnv)
    return size is not None and (size.default is inspect.Parameter.empty or is_vector_class)


def own_arguments(function: Callable[..., Any], index: int) -> Callable[..., Any]:
    """A partial with its own copy of its arguments, for the env with that index. Other functions stay as they are."""
    if not isinstance(function, functools.partial):
        return function
    return functools.partial(function.func, *own_copy(function.args, index), **own_copy(function.keywords, index))


def own_copy(value: Any, index: int) -> Any:
    """A deep copy for the env with that index. Large arrays and objects that are meant to be shared are not copied."""
    copies: dict[int, Any] = {}  # as `deepcopy` keeps them, so that an object that occurs twice is copied once
    result = _copy(value, copies)
    for part in copies.values():
        _reseed(part, index)
    return result


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is dict:
        copies[id(value)] = copied = dict[Any, Any]()
        copied.update((key, _copy(part, copies)) for key, part in value.items())
        return copied
    if type(value) is list:
        copies[id(value)] = items = list[Any]()
        items.extend(_copy(part, copies) for part in value)
        return items
    if type(value) is tuple:
        return tuple(_copy(part, copies) for part in value)
    if isinstance(value, np.ndarray) and (value.nbytes > _LARGEST_COPIED_ARRAY or not value.flags.writeable):
        view = value.view()
        view.flags.writeable = False
        return view
    if np.isscalar(value) or inspect.isroutine(value) or isinstance(value, np.memmap | BaseProxy):
        return value  # A copy of a bound method, a file's map or a manager's proxy would lose its link.
    known = len(copies)
    try:
        return copy.deepcopy(value, copies)
    except Exception:  # The value is, or holds, a lock, a queue or a connection.
        for half_made in list(copies)[known:]:
            del copies[half_made]
        return value


def _reseed(generator: Any, index: int) -> None:
    """Gives a copied random generator a stream of its own, since all copies would draw the same numbers."""
    if isinstance(generator, np.random.Generator):
        kind = type(generator.bit_generator)
        generator.bit_generator.state = kind([int(generator.integers(2**32)), index]).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed([generator.randint(2**31), index])
    elif isinstance(generator, random.Random):
        generator.seed(f"{generator.random()} {index}")


def is_users_own(env_id: str) -> bool:
    """Whether gymnasium's registry has an env under that id, other than one that envpool has ported."""
    if env_id not in gymnasium.registry:
        return False
    entry = gymnasium.registry[env_id].entry_point or gymnasium.registry[env_id].vector_entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    return module.partition(".")[0] not in _PORTED


def import_owner(env_id: str) -> str | None:
    """Imports the package that is known to register `env_id`, and returns its name if it is not installed."""
    package = "ale_py" if "NoFrameskip-" in env_id else None
    package = next((name for prefix, name in _PACKAGES.items() if env_id.startswith(prefix)), package)
    if package:
        with contextlib.suppress(ImportError):
            importlib.import_module(package)
            return None
    return package


def make_registered(
    env_spec: Any, kwargs: dict[str, Any], index: int, rows: int, render: bool = False, **more: Any
) -> gymnasium.Env:
    """Makes an env as `construct` does, from a registry entry. An entry reaches workers even if a script made it."""
    creator = _creator(env_spec)
    indices = {name: index for name in _index_arguments(creator, index) if name not in env_spec.kwargs}
    atari_screen = is_ale(env_spec) and "obs_type" not in kwargs
    kwargs = indices | more | own_copy(kwargs, index)
    if atari_screen:
        kwargs = kwargs | {"obs_type": "grayscale"}
    if render and takes_keyword(creator, "render_mode"):
        kwargs = kwargs | {"render_mode": "rgb_array"}
    try:
        env = gymnasium.make(env_spec, disable_env_checker=True, **kwargs)
    except (gymnasium.error.Error, TypeError) as error:
        raise OribiError(f"gymnasium cannot make it: {error}") from None
    return _as_stacked_frames(env) if atari_screen else env


def _creator(env_spec: Any) -> Any:
    entry = env_spec.entry_point
    if entry is None:
        raise OribiError(
            f"it is registered only as a vector env. Give `lambda: gymnasium.make_vec({env_spec.id!r}, 8)`."
        )
    return gymnasium.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry


def is_ale(env_spec: Any) -> bool:
    """Whether this registry entry is one of ale-py's Atari games."""
    return str(env_spec.entry_point).startswith("ale_py")


def _as_stacked_frames(env: gymnasium.Env) -> gymnasium.Env:
    from PIL import Image

    def shrink(screen: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(screen).resize((84, 84), Image.Resampling.BOX))

    env = gymnasium.wrappers.TransformObservation(env, shrink, gymnasium.spaces.Box(0, 255, (84, 84), np.uint8))
    return gymnasium.wrappers.FrameStackObservation(env, 4)

"""Envs from gymnasium's registry."""

import contextlib
import importlib
import warnings
from typing import Any

import gymnasium
import numpy as np

from oribi.envs.backends.python.making import Order, index_arguments, own_copy
from oribi.envs.introspection import takes_keyword
from oribi.errors import OribiError

# Packages that register their ids when imported, by the prefix of those ids.
_PACKAGES = {
    "ALE/": "ale_py",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
    "popgym-": "popgym",
    "dm_control/": "shimmy",
    "bsuite/": "shimmy",
}


def import_owner(env_id: str) -> str | None:
    """Imports the package that is known to register `env_id`, and returns its name if it is not installed."""
    package = "ale_py" if "NoFrameskip-" in env_id else None
    package = next((name for prefix, name in _PACKAGES.items() if env_id.startswith(prefix)), package)
    if package:
        with contextlib.suppress(ImportError):
            importlib.import_module(package)
            return None
    return package


def make_registered(env_spec: Any, kwargs: dict[str, Any], order: Order, **more: Any) -> gymnasium.Env:
    """Makes an env from its registry entry, which reaches workers even if a script registered it."""
    creator = _creator(env_spec)
    indices = {
        name: index for name, index in index_arguments(creator, order.index).items() if name not in env_spec.kwargs
    }
    atari_screen = is_ale(env_spec) and "obs_type" not in kwargs
    kwargs = indices | more | own_copy(kwargs, order.index)
    if atari_screen:
        kwargs = kwargs | {"obs_type": "grayscale"}
    if order.to_film and takes_keyword(creator, "render_mode"):
        kwargs = kwargs | {"render_mode": "rgb_array"}
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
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

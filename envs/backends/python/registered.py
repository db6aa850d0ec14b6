"""Envs from gymnasium's registry."""

import contextlib
import importlib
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
# Packages whose envs envpool has rewritten under the same ids.
_PORTED = (
    "ale_py", "gym", "gymnasium", "gymnasium_robotics", "highway_env", "marlgrid", "metaworld", "minigrid", "myosuite",
    "shimmy", "vizdoom",
)  # fmt: skip


def is_users_own(env_id: str) -> bool:
    """Whether gymnasium's registry has an env under that id which envpool's env of the same id is no version of."""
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

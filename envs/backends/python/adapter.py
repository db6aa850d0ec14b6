"""One Python env, as people write them: on gymnasium's API or on the old one."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from oribi.envs.spaces.describe import describe_spaces
from oribi.errors import OribiError
from oribi.specs import Spec

_CONFIG_NAMES = ("config", "env_config", "cfg")
_INDEX_NAMES = ("index", "env_index")


def construct(factory: Callable[..., Any], index: int, kwargs: dict[str, Any], to_film: bool = False) -> Any:
    """Calls a class or factory in the way its signature asks for."""
    signature = inspect.signature(factory)
    parameters = signature.parameters
    config_name = next((name for name in _CONFIG_NAMES if name in parameters), None)
    if config_name and config_name not in kwargs:
        named = {name: value for name, value in kwargs.items() if name in parameters}
        config = {name: value for name, value in kwargs.items() if name not in parameters}
        has_own_default = parameters[config_name].default not in (inspect.Parameter.empty, None)
        kwargs = named if has_own_default and not config else named | {config_name: config}
    kwargs = {name: index for name in _INDEX_NAMES if name in parameters} | kwargs
    if to_film and takes_keyword(factory, "render_mode"):
        kwargs |= {"render_mode": "rgb_array"}
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise OribiError(f"it cannot be called with env_kwargs={kwargs}: {error}.") from None
    return factory(**kwargs)


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """Whether it can be called with that keyword."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


class PythonEnv:
    """Gives any env gymnasium's `reset` and `step`, and seeds it once."""

    def __init__(self, env: Any, seed: int) -> None:
        for needed in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, needed, None) is None:
                raise OribiError(f"the {type(env).__name__} that was made has no `{needed}`, so it is not an env.")
        if hasattr(env, "single_observation_space"):
            raise OribiError("it is a vector env. Give a single env and set num_envs.")
        self._env = env
        self._seed: int | None = seed
        self._takes_seed = takes_keyword(env.reset, "seed")

    def describe(self, info: dict[str, Any]) -> Spec:
        """The env's spaces, given the `info` of a reset."""
        env = self._env
        stacked = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("stack_size")
        frames = env.get_wrapper_attr("stack_size") if stacked else 1
        return describe_spaces(env.observation_space, env.action_space, info, frames)

    def reset(self) -> tuple[Any, dict[str, Any]]:
        """The first observation and info of a new episode."""
        seed, self._seed = self._seed, None
        if seed is not None:
            self._call_seed_methods(seed)
        result = self._env.reset(seed=seed) if seed is not None and self._takes_seed else self._env.reset()
        return (result[0], dict(result[1])) if self._includes_info(result) else (result, {})

    def _call_seed_methods(self, seed: int) -> None:
        """Seeds the spaces and, on the old API, the env."""
        spaces = [self._env.action_space, self._env.observation_space]
        for offset, owner in enumerate(spaces if self._takes_seed else [self._env, *spaces]):
            if callable(getattr(owner, "seed", None)):
                owner.seed(seed + offset)

    def _includes_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return False
        # On the old API, an observation of Tuple(anything, Dict) looks like (observation, info).
        parts = getattr(self._env.observation_space, "spaces", None)
        second = getattr(parts[1], "spaces", None) if isinstance(parts, tuple) and len(parts) == 2 else None
        return not (isinstance(second, Mapping) and set(second) == set(result[1]))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """The observation, reward, terminated, truncated and info."""
        result = self._env.step(action)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise OribiError(
                f"step returned {reprlib.repr(result)}. Return (observation, reward, terminated, truncated, info)."
            )
        observation, reward, *flags, info = result
        info = {} if info is None else info
        if not isinstance(info, Mapping):
            raise OribiError(f"the last value that step returned is a {type(info).__name__}, not the info dict.")
        if len(flags) == 2:
            terminated, truncated = flags
        else:
            done, timed_out = flags[0], info.get("TimeLimit.truncated", False)
            terminated, truncated = done and not timed_out, done and timed_out
        return observation, reward, terminated, truncated, dict(info)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The env's own, if it has any."""
        return getattr(self._env, "metadata", None) or {}

    def render(self) -> np.ndarray:
        """A uint8 picture `[H, W, 3]`."""
        try:
            render: Any = getattr(self._env, "render", lambda: None)
            picture = render(mode="rgb_array") if "mode" in inspect.signature(render).parameters else render()
        except NotImplementedError:
            picture = None
        except (ImportError, gymnasium.error.Error) as error:
            raise OribiError(f"it cannot render: {error}") from None
        picture = np.asarray(picture)
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((3,), (4,)):
            raise OribiError(
                "it cannot render. To be filmed, an env's render() must return a uint8 array [height, width, 3] "
                'under render_mode="rgb_array". Leave out the video to evaluate it.'
            )
        return picture[..., :3]

    def close(self) -> None:
        """Closes the env, if it has a way to."""
        if hasattr(self._env, "close"):
            self._env.close()

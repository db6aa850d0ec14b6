"""One of envpool's pools as a vector env whose spaces say what is true. All of envpool's conventions are here."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from oribi.envs.introspection import class_names, vector_core
from oribi.envs.masks import MASK_KEY
from oribi.envs.vector.rows import Layer
from oribi.errors import OribiError

Step = tuple[Any, Any, Any, Any, dict[str, Any]]
_FILTERING = threading.Lock()  # Actors whose blocks overlapped would leave all warnings ignored for good.
PYTHON_VERSION = "If gymnasium has this env too, set backend='gymnasium'."


class MissionSpace(spaces.Box):
    """A MiniGrid mission as zero-padded bytes. It has the name of minigrid's own space, and so is read as text."""


class BabyAIMissionSpace(MissionSpace):
    """Likewise, for BabyAI's longer missions."""


def is_pool(env: Any) -> bool:
    """Whether envpool made it, for either of its APIs."""
    return "envpool.EnvPoolMixin" in class_names(env)


def is_mujocos_infinity(bound: Any) -> bool:
    """MuJoCo writes "no limit" as 1e10. A policy's actions would be scaled to that."""
    return bool(np.all(bound == 1e10))


class PoolView(Layer):
    """`env` is a pool, perhaps under the user's vector wrappers.

    With `declared_actions`, the action space stays as envpool declares it, for policies that were trained so.
    """

    def __init__(self, env: Any, declared_actions: bool = False) -> None:
        pool = vector_core(env)
        self._config, kind = pool.config, type(pool).__name__
        _check_pool(pool)
        with _FILTERING, warnings.catch_warnings(action="ignore"):  # envpool declares float32 bounds in float64.
            observation_space, action_space = _mend(env.single_observation_space), _mend(env.single_action_space)
        if kind.startswith("Vizdoom") and not (declared_actions or self._config["use_combined_action"]):
            raise OribiError(
                "its buttons are declared as floats, and any value but 0 presses one, so a policy would hold them all "
                "down. Set use_combined_action=True."
            )
        if (
            kind.startswith("MiniGrid")
            and isinstance(observation_space, spaces.Dict)
            and "mission" in observation_space.spaces
        ):
            text = BabyAIMissionSpace if self._config["env_name"].startswith("babyai") else MissionSpace
            observation_space["mission"] = text(0, 255, observation_space["mission"].shape, np.uint8)
        if not declared_actions and is_mujocos_infinity(getattr(action_space, "high", 0)):
            action_space = spaces.Box(-np.inf, np.inf, action_space.shape, action_space.dtype)
        self._joint_choices = _joint_choices(observation_space, action_space)
        if self._joint_choices:
            action_space = spaces.Discrete(int(np.prod(self._joint_choices)))
        super().__init__(env, observation_space, action_space)
        self.steps_any_rows = env is pool
        self.stacked_frames = self._config.get("stack_num", 1) if env is pool else 1
        self.life_lost = np.zeros(self.num_envs, bool)  # whether an env's last step ended an episode but no game
        self.latest_observation: Any = None  # The pool never refills it.
        self._has_lives = kind.startswith("Atari")
        counter = observation_space.get("step_count") if isinstance(observation_space, spaces.Dict) else None
        self._last_count = counter.n - 1 if isinstance(counter, spaces.Discrete) else None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """A pool gets its seeds when it is made."""
        if options:
            raise OribiError(f"a wrapper passes options to reset, and envpool takes none. {PYTHON_VERSION}")
        return self.env.reset()

    def step(self, actions: Any) -> Step:
        return self._read(self.env.step(self._raw(actions)), slice(None))

    def begin_step(self, actions: Any) -> Callable[[], Step]:
        """As in `BatchedEnv`, where `steps_any_rows`."""
        self.env.send(self._raw(actions))
        return lambda: self._read(self.env.recv(), slice(None))

    def step_rows(self, actions: Any, rows: list[int]) -> Step:
        """Steps only those envs, where `steps_any_rows`."""
        return self._read(self.env.step(self._raw(actions), np.array(rows)), rows)

    def reset_rows(self, rows: list[int]) -> tuple[Any, dict[str, Any]]:
        """Starts new games in only those envs, where `steps_any_rows`."""
        self.life_lost[rows] = False
        return self.env.reset(np.array(rows))

    def render_one(self, row: int) -> np.ndarray:
        """One env's picture."""
        return vector_core(self.env).render([row])[0]

    def _raw(self, actions: Any) -> Any:
        """A wrapper's actions have passed no check, and a bad one can make envpool end the process."""
        space: Any = self.single_action_space
        actions = np.asarray(actions)
        if actions.dtype.kind not in "biuf" or actions.shape[1:] != space.shape:
            raise OribiError(f"an action of shape {actions.shape[1:]} and type {actions.dtype} is not in {space}.")
        if space.dtype.kind != "f":
            is_box = isinstance(space, spaces.Box)
            low, high = (space.low, space.high) if is_box else (space.start, space.start + space.n - 1)
            if (outside := ~((actions >= low) & (actions <= high))).any():
                raise OribiError(f"the action {actions[outside][0]} is not in {space}.")
        if self._joint_choices:
            return np.stack(np.unravel_index(actions, self._joint_choices), axis=-1)
        return actions

    def _read(self, result: Step, rows: slice | list[int]) -> Step:
        observation, reward, terminated, truncated, info = result
        if self._has_lives:
            self.life_lost[rows] = terminated & ~info["terminated"].astype(bool)
        if self._last_count is not None:  # Some of Jumanji's games count one step past their space at the time limit.
            observation = observation | {"step_count": np.minimum(observation["step_count"], self._last_count)}
        self.latest_observation = observation
        return observation, reward, terminated, truncated, info


def _check_pool(pool: Any) -> None:
    if not hasattr(type(pool), "single_observation_space"):
        raise OribiError("the pool follows dm_env's API. Make it with envpool.make_gymnasium.")
    if pool.config["max_num_players"] > 1:
        raise OribiError(
            "it has several players, whom envpool gives no rows of their own. Choose an env with one player, or a "
            "PettingZoo parallel env."
        )
    if pool.config.get("reward_clip"):
        raise OribiError("it clips rewards, which would change its returns. Use the agent's clip_rewards instead.")
    if pool.is_async:
        raise OribiError("the pool steps only some of its envs at a time. Make it without batch_size.")
    if pool.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) != AutoresetMode.NEXT_STEP:
        raise OribiError("it resets on an episode's last step. Use the id without AutoReset, which is the same game.")


def _mend(space: Any) -> Any:
    """A copy without parts that hold nothing, and with true bounds."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _mend(part)) for key, part in space.items() if 0 not in (part.shape or ())])
    # envpool declares an unbounded float as lying between the smallest positive one and the largest.
    if isinstance(space, spaces.Box) and space.dtype.kind == "f" and (space.low == np.finfo(space.dtype).tiny).all():
        return spaces.Box(-np.inf, np.inf, space.shape, space.dtype.type)
    return space


def _joint_choices(observation_space: Any, action_space: Any) -> tuple[int, ...]:
    """The choices in each part of the action, if the mask has an entry for each combination of them."""
    mask = observation_space.get(MASK_KEY) if isinstance(observation_space, spaces.Dict) else None
    if mask is None or not isinstance(action_space, spaces.Box) or action_space.dtype.kind == "f":
        return ()
    choices = tuple((action_space.high.ravel() + 1).tolist())
    return choices if len(choices) > 1 and mask.shape == choices and not action_space.low.any() else ()

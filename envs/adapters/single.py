"""One Python env, as people write them: on gymnasium's API or on the old one."""

import copy
import reprlib
from collections.abc import Mapping
from typing import Any

from oribi.envs.adapters.adapter import Adapter, Place
from oribi.envs.adapters.seat import Seat
from oribi.envs.introspection import find_mask_method, owner_of, takes_keyword
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree


class SingleAdapter(Adapter):
    """It seeds the env once."""

    def __init__(self, env: Any, place: Place) -> None:
        for needed in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, needed, None) is None:
                raise OribiError(f"the {type(env).__name__} that was made has no `{needed}`, so it is not an env.")
        super().__init__(env, place)
        self._unused_start: tuple[Any, Mapping[str, Any]] | None = None

    def start(self) -> Spec:
        env, seed = self.env, self.place.seeds[0]
        takes_seed = takes_keyword(env.reset, "seed")
        spaces = [env.action_space, env.observation_space]
        for offset, owner in enumerate(spaces if takes_seed else [env, *spaces]):
            if callable(getattr(owner, "seed", None)):
                owner.seed(seed + offset)
        observation, info = self._with_info(env.reset(seed=seed) if takes_seed else env.reset())
        frames = getattr(owner_of(env, "stack_size"), "stack_size", 1)
        self._seat = Seat(
            self.place,
            lambda: (env.observation_space, env.action_space),
            find_mask_method(env),
            frames if isinstance(frames, int) and frames > 0 else 1,
        )
        spec = self._seat.describe(observation, info)
        self._unused_start = copy.deepcopy(observation), info  # The next copy's start may refill the same array.
        return spec

    def conform_to(self, spec: Spec) -> None:
        self._seat.conform_to(spec)

    def reset(self, step: TimeStep) -> None:
        start, self._unused_start = self._unused_start, None
        self._seat.write_start(step, *(start or self._with_info(self.env.reset())))
        self.is_between_games = False

    def step(self, step: TimeStep, actions: Tree) -> None:
        if self.is_between_games:
            self.reset(step)
        else:
            result = _five_values(self.env.step(self._seat.action(actions)))
            self.is_between_games = self._seat.write_transition(step, *result)

    def _with_info(self, result: Any) -> tuple[Any, Mapping[str, Any]]:
        """The observation and the info of a reset, on either API."""
        if not (isinstance(result, tuple | list) and len(result) == 2):
            return result, {}
        if result[1] is None:
            return result[0], {}
        # On the old API, an observation of Tuple(anything, Dict) looks like (observation, info).
        parts = getattr(self.env.observation_space, "spaces", None)
        second = getattr(parts[1], "spaces", None) if isinstance(parts, tuple) and len(parts) == 2 else None
        is_info = isinstance(result[1], Mapping) and not (isinstance(second, Mapping) and set(second) == set(result[1]))
        return (result[0], dict(result[1])) if is_info else (result, {})


def _five_values(result: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
    """The observation, reward, terminated, truncated and info of a step, on either API."""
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
    elif info.get("TimeLimit.truncated", False):
        terminated, truncated = False, flags[0]
    else:
        terminated, truncated = flags[0], False
    return observation, reward, terminated, truncated, info

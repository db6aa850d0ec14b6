"""What a group of Python envs needs from each of its objects."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from oribi.envs.batched import EnvEvents
from oribi.envs.introspection import call_method
from oribi.envs.spaces.values import as_picture
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree


@dataclasses.dataclass(frozen=True)
class Place:
    """Where in its group an object stands, and what the group wants from it."""

    row: int  # its first
    seeds: list[int]  # for that row and those after it. There may be fewer or more than the object has rows.
    info_keys: tuple[str, ...]
    events: EnvEvents
    first_copy: Spec | None = None  # the spaces of the run's first env, in training


class Adapter(abc.ABC):
    """One object, which fills `width` neighbouring rows of each step. Those rows come to it as blank first steps."""

    width = 1
    are_players = False
    is_between_games = False  # whether its next step is only a reset

    def __init__(self, env: Any, place: Place) -> None:
        self.env, self.place = env, place

    @abc.abstractmethod
    def start(self) -> Spec:
        """Seeds and resets the env, since only that shows whether it has a mask. The first `reset` shows this start."""

    @abc.abstractmethod
    def conform_to(self, spec: Spec) -> None:
        """As in `BatchedEnv`. It follows `start`."""

    @abc.abstractmethod
    def reset(self, step: TimeStep) -> None:
        """Starts new games, and writes their observations."""

    @abc.abstractmethod
    def step(self, step: TimeStep, actions: Tree) -> None:
        """Takes its rows of the group's actions, and writes what follows."""

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Calls a method of the env, and gives the result for each row."""
        return [call_method(self.env, name, args, kwargs)] * self.width

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The env's own, if it has any."""
        return getattr(self.env, "metadata", None) or {}

    def render(self) -> np.ndarray:
        """A uint8 picture `[H, W, 3]`."""
        try:
            picture = self._draw(getattr(self.env, "render", lambda: None))
        except NotImplementedError:
            picture = None
        except (ImportError, gymnasium.error.Error) as error:
            raise OribiError(f"it cannot render: {error}") from None
        try:
            return as_picture(picture)
        except OribiError as error:
            raise OribiError(
                f"it cannot render: {error} To be filmed, an env's render() must return pixels [height, width, 3] from "
                '0 to 255 or from 0 to 1, under render_mode="rgb_array". Leave out the video to evaluate it.'
            ) from None

    def _draw(self, render: Callable[..., Any]) -> Any:
        return render(mode="rgb_array") if "mode" in inspect.signature(render).parameters else render()

    def close(self) -> None:
        """Closes the env, if it has a way to."""
        if hasattr(self.env, "close"):
            self.env.close()

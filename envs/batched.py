"""The interfaces through which actors and evaluation see envs."""

import abc
import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """What a run asks of its envs besides stepping."""

    info_keys: tuple[str, ...] = ()  # entries of `info` whose values are collected
    restart: bool = False  # whether an env that fails is replaced
    timeout: float = math.inf  # seconds after which a step counts as hung
    max_restarts: int = 10  # how often in a row a replacement is tried
    from_any_thread: bool = True  # whether other threads than the one that opens the envs will use them


@dataclasses.dataclass
class EnvEvents:
    """What envs have to report besides their steps."""

    faults: list[str] = dataclasses.field(default_factory=list)  # one account for each restart
    warnings: list[str] = dataclasses.field(default_factory=list)  # Several envs may give the same.
    info: dict[str, list[float]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    info_rows: dict[str, list[int]] = dataclasses.field(default_factory=lambda: defaultdict(list))  # whose each is

    def warn(self, text: str) -> None:
        """Adds a warning, unless it is here already."""
        if text not in self.warnings:
            self.warnings.append(text)

    def add_info(self, key: str, rows: list[int], values: list[float]) -> None:
        """Adds the value that each of those rows gave for a key of `info`."""
        self.info[key] += values
        self.info_rows[key] += rows

    def merge(self, other: "EnvEvents", rows: Sequence[int] | None = None) -> None:
        """Adds the other's events after these. `rows` has the row here for each of the other's."""
        self.faults += other.faults
        for text in other.warnings:
            self.warn(text)
        for key, values in other.info.items():
            theirs = other.info_rows[key]
            self.add_info(key, theirs if rows is None else [rows[row] for row in theirs], values)

    def take(self) -> "EnvEvents":
        """Moves all events into a new object."""
        taken = copy.copy(self)
        vars(self).update(vars(EnvEvents()))
        return taken


class RowFault(OribiError):
    """One env of a batch has returned something that cannot be used."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class TracedEnvs(NamedTuple):
    """A batch of envs as a function that JAX can compile."""

    state: Tree
    step: Callable[[Tree, TimeStep, Tree], tuple[Tree, TimeStep]]  # from the state, the previous step and actions


class OpenEnvs(abc.ABC):
    """Envs that have been made. `previous_action` in their steps is for the caller to fill in."""

    spec: Spec
    num_envs: int
    events: EnvEvents
    may_hang = False  # whether a step can block for ever, beyond the reach of `interrupt`

    @abc.abstractmethod
    def conform_to(self, spec: Spec) -> None:
        """Takes that spec for its own, before the first reset. It raises if an env's spaces do not fit."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the envs, with their threads and processes."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every env between two steps, and returns their results."""
        raise OribiError(f"These envs have no methods to call, such as {name}. That needs envs written in Python.")

    def interrupt(self) -> None:  # noqa: B027
        """Makes a step that another thread is waiting for give up, where that is possible."""

    def take_events(self) -> EnvEvents:
        """The events since the last call."""
        return self.events.take()


class BatchedEnv(OpenEnvs):
    """Envs that step together."""

    width = 1  # the neighbouring rows that come from one object, such as a vector env or a game of several players
    are_players = False  # whether those rows are the players of one game
    shifting_frames = 1  # the depth of a stack of frames that is known to move on by exactly one in each step
    frames_per_second = 30.0  # for a video

    @abc.abstractmethod
    def reset(self) -> TimeStep:
        """Starts a new game in every env."""

    @abc.abstractmethod
    def step(self, actions: Tree) -> TimeStep:
        """Steps every env. One whose episode has just ended ignores its action and resets."""

    def begin_step(self, actions: Tree) -> Callable[[], TimeStep]:
        """`step` in two halves, so that several batches can work at once. Calling the result finishes it."""
        return lambda: self.step(actions)

    def traced(self) -> TracedEnvs | None:
        """These envs in a form that JAX can compile, if they have one and it is faster."""
        return None

    def render(self) -> np.ndarray:
        """The first env as a uint8 picture `[H, W, 3]`, for envs from `EnvSource.open_to_film`."""
        raise NotImplementedError


class AsyncEnvs(OpenEnvs):
    """Envs that each go at their own pace, from a reset on."""

    @abc.abstractmethod
    def receive(self) -> tuple[np.ndarray, TimeStep]:
        """The rows of the first few envs to have finished a step, and their steps."""

    @abc.abstractmethod
    def send(self, rows: np.ndarray, actions: Tree) -> None:
        """Starts a step of those envs."""

"""The one interface through which actors and evaluation see envs."""

import abc
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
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


@dataclasses.dataclass
class EnvEvents:
    """What envs have to report besides their steps."""

    faults: list[str] = dataclasses.field(default_factory=list)  # one account for each restart
    info: dict[str, list[float]] = dataclasses.field(default_factory=lambda: defaultdict(list))

    def merge(self, other: "EnvEvents") -> None:
        """Adds the other's events after these."""
        self.faults += other.faults
        for key, values in other.info.items():
            self.info[key] += values


class TracedEnvs(NamedTuple):
    """A batch of envs as a function that JAX can compile."""

    state: Tree
    step: Callable[[Tree, TimeStep, Tree], tuple[Tree, TimeStep]]  # from the state, the previous step and actions


class BatchedEnv(abc.ABC):
    """Envs that step together. `previous_action` in their steps is for the caller to fill in."""

    spec: Spec
    num_envs: int
    events: EnvEvents
    may_hang = False  # whether a step can block for ever, beyond the reach of `interrupt`
    shifting_frames = 1  # the depth of a stack of frames that is known to move on by exactly one in each step
    frames_per_second = 30.0  # for a video

    @abc.abstractmethod
    def reset(self) -> TimeStep:
        """Starts a new game in every env."""

    @abc.abstractmethod
    def step(self, actions: Tree) -> TimeStep:
        """Steps every env. One whose episode has just ended ignores its action and resets."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the envs, with their threads and processes."""

    def traced(self) -> TracedEnvs | None:
        """These envs in a form that JAX can compile, if they have one and it is faster."""
        return None

    def render(self) -> np.ndarray:
        """The first env as a uint8 picture `[H, W, 3]`, for envs from `EnvSource.open_to_film`."""
        raise NotImplementedError

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every env between two steps, and returns their results."""
        raise OribiError(f"These envs have no methods to call, such as {name}. That needs envs written in Python.")

    def interrupt(self) -> None:  # noqa: B027
        """Makes a step that another thread is waiting for give up, where that is possible."""

    def take_events(self) -> EnvEvents:
        """The events since the last call."""
        events, self.events = self.events, EnvEvents()
        return events

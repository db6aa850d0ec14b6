"""The one interface through which actors and evaluation see envs."""

import abc
import dataclasses
from collections import defaultdict

import numpy as np

from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree


@dataclasses.dataclass
class EnvEvents:
    """What envs have to report besides their steps."""

    faults: list[str] = dataclasses.field(default_factory=list)  # one account for each restart
    info: dict[str, list[float]] = dataclasses.field(default_factory=lambda: defaultdict(list))

    def merge(self, other: "EnvEvents") -> None:
        self.faults += other.faults
        for key, values in other.info.items():
            self.info[key] += values


class BatchedEnv(abc.ABC):
    """Envs that step together. `previous_action` in their steps is for the caller to fill in."""

    spec: Spec
    num_envs: int
    events: EnvEvents
    may_hang = False  # whether a step can block for ever, beyond the reach of `interrupt`
    frames_per_second = 30.0  # for a film

    @abc.abstractmethod
    def reset(self) -> TimeStep:
        """Starts a new game in every env."""

    @abc.abstractmethod
    def step(self, actions: Tree) -> TimeStep:
        """Steps every env. One whose episode has just ended ignores its action and resets."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def render(self) -> np.ndarray:
        """The first env as a uint8 picture `[H, W, 3]`, for envs from `EnvSource.open_to_film`."""
        raise NotImplementedError

    def interrupt(self) -> None:  # noqa: B027
        """Makes a step that another thread is waiting for give up, where that is possible."""

    def take_events(self) -> EnvEvents:
        events, self.events = self.events, EnvEvents()
        return events

"""The seam between the learner and whatever acts."""

import abc
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oribi.envs.batched import EnvEvents
from oribi.runtime.component import Component
from oribi.runtime.monitoring.progress import Clock
from oribi.steps import Trajectory
from oribi.trees import Tree


class Snapshot(NamedTuple):
    """The learner at one moment."""

    params: Tree  # replicated over the learner's devices
    reward_moments: Tree
    updates: int
    clock: Clock


class Unroll(NamedTuple):
    """What one actor collected in one turn."""

    envs: np.ndarray  # the env of each of the trajectory's unrolls, numbered within this host
    trajectory: Trajectory
    snapshot: Snapshot  # what it was collected with
    events: EnvEvents  # The rows of its `info` count through `trajectory.valid`, flattened.
    begins_anew: bool = False  # whether these envs replace others, whose games were lost unfinished
    seconds: float = 0.0  # that the actor took to collect it


class EnvCall(NamedTuple):
    """A call of a method of every env."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Collector(Component, abc.ABC):
    """Takes parameters and gives trajectories, a round at a time. Nothing runs until `start`."""

    awaited_calls: frozenset[str] = frozenset()  # the envs' methods that the user must call again before training

    @abc.abstractmethod
    def start(self, snapshot: Snapshot, first_step: int, calls: Sequence[EnvCall] = ()) -> None:
        """Makes the envs and those calls, and begins to act. Random streams follow from the seed and `first_step`.

        While there are `awaited_calls`, acting begins only with the first `collect`.
        """

    @abc.abstractmethod
    def collect(self, give_up: Callable[[], bool]) -> list[Unroll]:
        """The next round's unrolls, or none if `give_up` says so first. An error in acting is raised here."""

    def least_seconds(self, unrolls: list[Unroll]) -> dict[int, float]:
        """The time that the last round's unrolls took to collect, for each thread of work that runs side by side."""
        return {int(unroll.envs[0]): unroll.seconds for unroll in unrolls}

    @abc.abstractmethod
    def publish(self, snapshot: Snapshot) -> None:
        """Hands over new parameters. It also says that the learner is done with the last round."""

    @abc.abstractmethod
    def call_envs(self, call: EnvCall) -> list[Any]:
        """Each env's result. The call comes after the unrolls that actors have been given leave for."""

    @abc.abstractmethod
    def seconds(self) -> Counter[str]:
        """Time so far by activity, summed over the actors."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops acting and closes the envs, however far `start` got."""

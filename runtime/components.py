"""The stateful parts of a run on one host, and the seam through which it is trained."""

import abc
import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from oribi.runtime.acting.collector import EnvCall
from oribi.runtime.component import Component
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.learning.base import BaseLearner
from oribi.runtime.monitoring.env_monitor import EnvMonitor
from oribi.runtime.monitoring.episodes import Episodes
from oribi.runtime.monitoring.progress import Progress
from oribi.runtime.steering import Steering

if TYPE_CHECKING:
    from oribi.runtime.reporting import Report, Reporter


class StopRequested(Exception):
    """A signal reached one of the hosts, and all have stopped at the same step."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@dataclasses.dataclass(frozen=True)
class Components(abc.ABC):
    """Every run has these. Each kind of loop is a subclass, which adds its own."""

    progress: Progress
    episodes: Episodes
    env_monitor: EnvMonitor
    learner: BaseLearner
    steering: Steering

    most_steps_between_reports: ClassVar[int] = 10_000  # by default, in all but the longest runs

    def __iter__(self) -> Iterator[Component]:
        return iter(vars(self).values())

    @property
    @abc.abstractmethod
    def batch_length(self) -> int:
        """The transitions in each unroll of a batch."""

    @abc.abstractmethod
    def start(
        self, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = (), awaited_calls: Collection[str] = ()
    ) -> None:
        """Makes the envs, and those calls of them. The learner must have its state by now.

        Training is refused until the user has called the methods in `awaited_calls`.
        """

    @abc.abstractmethod
    def train_until_report(self, hosts: Hosts, reporter: "Reporter", signal: Callable[[], int]) -> "Report":
        """Trains until a report is due. `signal` returns the number of any signal that asks for a stop."""

    @abc.abstractmethod
    def call_envs(self, call: EnvCall) -> list[Any]:
        """Each env's result."""

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """A block that counts as time in training."""
        self.learner.stopwatch.skip()
        self.progress.start()
        try:
            yield
        finally:
            self.progress.pause()
            self.learner.stopwatch.lap("other")

    def seconds(self) -> dict[str, Counter[str]]:
        """Time so far by activity, for each role that has threads of its own."""
        return {"learner": self.learner.stopwatch.seconds()}

    @abc.abstractmethod
    def close(self) -> None:
        """Stops all threads and closes the envs, however far `start` got."""

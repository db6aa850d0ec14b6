"""How far a run has come, in steps and in seconds."""

import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.steps import Array


class Clock(NamedTuple):
    """Progress as compiled code gets it, in float32 scalars."""

    steps: Array
    progress: Array  # from 0 to 1
    settings: Any = None  # the agent's `FloatSettings` at that step


ZERO_CLOCK = Clock(np.float32(0), np.float32(0))


class Progress(Component):
    """The steps of all hosts, and the seconds in training, which go on from those of earlier starts.

    Actors work ahead, before the first round and between reports. So steps count as having taken at least as long as
    the actors took to collect them.
    """

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.steps = 0
        self._reported_steps = 0
        self._reported_seconds = 0.0
        self.started = False  # whether this start of the run has begun to train
        self._running_since: float | None = None
        self._unreported_seconds = 0.0
        self._acting_seconds: Counter[int] = Counter()  # since the last report, for each actor

    @property
    def finished(self) -> bool:
        """Whether all steps have been taken."""
        return self.steps >= self.total_steps

    @property
    def has_news(self) -> bool:
        """Whether steps have been taken since the last report."""
        return self.steps > self._reported_steps

    @property
    def clock(self) -> Clock:
        """The steps so far, for schedules."""
        return Clock(np.float32(self.steps), np.float32(self.steps / self.total_steps))

    def start(self) -> None:
        """Starts the seconds, unless they are running."""
        self.started = True
        if self._running_since is None:
            self._running_since = time.monotonic()

    def pause(self) -> None:
        """Stops the seconds, as while the user's own code runs between two reports."""
        if self._running_since is not None:
            self._unreported_seconds += time.monotonic() - self._running_since
        self._running_since = None

    def advance(self, steps: int, acting_seconds: dict[int, float] | None = None) -> None:
        """Counts the steps of one round, up to the run's last. `acting_seconds` is from `Collector.least_seconds`."""
        self.steps = min(self.total_steps, self.steps + steps)
        self._acting_seconds.update(acting_seconds)

    def passed_multiple_of(self, period: int) -> bool:
        """Whether that has happened since the last report."""
        return self.steps // period > self._reported_steps // period

    def get_state(self) -> State:
        return State({"step": self.steps, "seconds": self._reported_seconds})

    def set_state(self, stored: StoredState) -> None:
        self.steps = self._reported_steps = stored.numbers["step"]
        self._reported_seconds = float(stored.numbers["seconds"])

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        if self._running_since is not None:
            self.pause()
            self.start()
        own = max([self._unreported_seconds, *self._acting_seconds.values(), 1e-9])
        elapsed = float(hosts.gather(seconds=own)["seconds"].max())
        rate = (self.steps - self._reported_steps) / elapsed
        self._reported_steps, self._unreported_seconds, self._acting_seconds = self.steps, 0.0, Counter()
        self._reported_seconds += elapsed
        return {"step": self.steps, "seconds": self._reported_seconds, "steps_per_second": rate}

"""How far a run has come, in steps and in seconds."""

import time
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
    """Steps are counted over all hosts. Seconds run from the first round, and go on from those of earlier starts."""

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.steps = 0
        self._reported_steps = 0
        self._reported_seconds = 0.0
        self._reported_at: float | None = None

    @property
    def started(self) -> bool:
        """Whether this start of the run has begun to train."""
        return self._reported_at is not None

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
        if self._reported_at is None:
            self._reported_at = time.monotonic()

    def advance(self, steps: int) -> None:
        """Counts the steps of one round, up to the run's last."""
        self.steps = min(self.total_steps, self.steps + steps)

    def passed_multiple_of(self, period: int) -> bool:
        """Whether that has happened since the last report."""
        return self.steps // period > self._reported_steps // period

    def get_state(self) -> State:
        return State({"step": self.steps, "seconds": self._reported_seconds})

    def set_state(self, stored: StoredState) -> None:
        self.steps = self._reported_steps = stored.numbers["step"]
        self._reported_seconds = float(stored.numbers["seconds"])

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        now = time.monotonic()
        elapsed = max(now - (self._reported_at or now), 1e-9)
        rate = (self.steps - self._reported_steps) / elapsed
        self._reported_steps, self._reported_at = self.steps, now
        self._reported_seconds += elapsed
        return {"step": self.steps, "seconds": self._reported_seconds, "steps_per_second": rate}

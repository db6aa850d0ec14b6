"""Several processes that train as one."""

import dataclasses
import math
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from oribi.errors import HostLost, OribiError, first_line
from oribi.waiting import Result, call_watched

_SECONDS_AFTER_A_SIGNAL = 8.0  # that the others get to finish their round and stop together
_SECONDS_AFTER_AN_END = 1.0  # It may have done its part of the collective first.


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes that train together, and this one's rank. By default it is alone."""

    count: int = 1
    rank: int = 0
    timeout: float = math.inf  # seconds that the others may keep this one waiting
    signal: Callable[[], int] = lambda: 0  # the number of any signal that has asked this one to stop
    one_has_ended: Callable[[], bool] = lambda: False

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the logs and checkpoints."""
        return self.rank == 0

    def together(self, collective: Callable[[], Result]) -> Result:
        """Calls a function that needs all hosts. Raises HostLost if one has died, or is waited for in vain."""
        if self.count == 1:
            return collective()
        deadlines = {f"it has been silent for {self.timeout:g} s (host_timeout)": time.monotonic() + self.timeout}

        def watch() -> None:
            now = time.monotonic()
            if self.signal():
                deadlines.setdefault("it has not stopped with this one", now + _SECONDS_AFTER_A_SIGNAL)
            if self.one_has_ended():
                deadlines.setdefault("its process has ended", now + _SECONDS_AFTER_AN_END)
            for cause, deadline in deadlines.items():
                if now > deadline:
                    raise HostLost(cause)

        try:
            return call_watched(collective, watch)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # Gloo raises either.
            if "RESOURCE_EXHAUSTED" in str(error):  # This host is out of memory.
                raise
            raise HostLost(first_line(error)) from None

    def gather(self, **numbers: float) -> dict[str, np.ndarray]:
        """Every host's value of each number. All hosts must call this together."""
        rows = np.array([list(numbers.values())], np.float64)
        if self.count > 1:
            words = rows.view(np.uint32)  # JAX would round float64 to float32.
            rows = self.together(lambda: np.array(multihost_utils.process_allgather(words, tiled=True))).view(
                np.float64
            )
        return dict(zip(numbers, rows.T, strict=True))

    def sum(self, number: float) -> float:
        """The sum of every host's number. All hosts must call this together."""
        return float(self.gather(number=number)["number"].sum())

    def share(self, total: int, name: str) -> int:
        """One host's share of the setting `name`."""
        if total % self.count:
            raise OribiError(f"{name}={total} does not divide among {self.count} hosts. Use a multiple of that.")
        return total // self.count

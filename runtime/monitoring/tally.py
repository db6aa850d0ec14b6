"""Counts and sums over all hosts."""

import numpy as np

from oribi.runtime.hardware.hosts import Hosts


class Tally:
    """A count over all hosts and all starts of a run. Hosts learn of each other's additions when they `sync`."""

    def __init__(self, total: int = 0) -> None:
        self._synced = int(total)
        self._added_here = 0

    @property
    def total(self) -> int:
        """The count as far as this host knows it."""
        return self._synced + self._added_here

    def add(self, count: int) -> None:
        """Counts what has happened on this host."""
        self._added_here += count

    def sync(self, hosts: Hosts) -> int:
        """The whole count. All of `hosts` call this together."""
        self._synced += int(hosts.sum(self._added_here))
        self._added_here = 0
        return self._synced


def sum_over_hosts(hosts: Hosts, values: np.ndarray) -> np.ndarray:
    """The sum of every host's array. All of `hosts` call this together, with arrays of one shape."""
    if not values.size:
        return values
    gathered = hosts.gather(**{str(index): value for index, value in enumerate(values.flat)})
    return np.reshape([each.sum() for each in gathered.values()], values.shape)

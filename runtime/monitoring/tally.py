"""Counts and means over all hosts."""

from collections.abc import Collection, Mapping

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


def means_over_hosts(hosts: Hosts, values: Mapping[str, Collection[float]]) -> dict[str, float]:
    """The mean of every host's values under each name that has any. All of `hosts` call this with the same names."""
    if not values:
        return {}
    sums = hosts.gather(**{name: sum(each) for name, each in values.items()})
    counts = hosts.gather(**{name: len(each) for name, each in values.items()})
    return {name: float(sums[name].sum() / counts[name].sum()) for name in values if counts[name].any()}

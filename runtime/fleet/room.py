"""Whether the cluster has room for a fleet. Ray itself would wait for ever."""

import logging
import math
import time
from collections.abc import Sequence

from oribi.errors import RunFailed
from oribi.runtime.fleet.connection import connected_ray
from oribi.runtime.fleet.link import Link
from oribi.runtime.settings import RuntimeSettings

_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_TO_PLACE = 30.0  # A cluster with room starts a process sooner, even when it starts many.
_log = logging.getLogger("oribi")


def count_places(nodes: Sequence[dict[str, float]], resources: dict[str, float]) -> float:
    """How many actors that each need `resources` fit on nodes that have those. None can span two nodes."""
    needed = {name: amount for name, amount in resources.items() if amount}
    if not needed:
        return math.inf
    return sum(min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in needed.items()) for node in nodes)


def describe_resources(resources: dict[str, float]) -> str:
    """As they are written on the command line."""
    return " ".join(f"{name}={amount:g}" for name, amount in resources.items())


class RoomWatch:
    """Warns when actors lack a place, and raises once the run has had to wait for them for `remote_timeout`.

    It waits that long because nodes may still be joining. `wanted` counts the actors of all the learner's hosts.
    """

    def __init__(self, settings: RuntimeSettings, resources: dict[str, float], wanted: int) -> None:
        self.is_short = False  # whether actors without a place may stay so, and are not just starting
        self._settings, self._resources, self._wanted = settings, resources, wanted
        self._next_check = 0.0
        self._stalled_since: float | None = None
        self._last_warning = ""

    def check(self, links: Sequence[Link]) -> None:
        """Looks at this host's actors, at most once a second."""
        now, timeout = time.monotonic(), self._settings.remote_timeout
        if now < self._next_check:
            return
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        waits = [now - link.launched_at for link in links if not link.is_placed]
        shortage = self._shortage(max(waits)) if waits else ""
        self.is_short = bool(shortage)
        can_go_on = self._settings.pacing == "free" and len(waits) < len(links)
        if shortage and shortage != self._last_warning:
            outlook = "It trains with those that have one" if self._settings.pacing == "free" else "It needs them all"
            _log.warning(f"{shortage} {outlook}, and waits for up to {timeout:g} s (remote_timeout) if it must.")
        self._last_warning = shortage
        if can_go_on or not shortage:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since > timeout:
            free_pacing = "" if self._settings.pacing == "free" else " With pacing='free', actors may join late."
            raise RunFailed(
                f"{shortage} It has waited for {timeout:g} s (remote_timeout). "
                f"Add nodes, or lower remote_actors or remote_resources.{free_pacing}"
            )

    def _shortage(self, longest_wait: float) -> str:
        nodes = [node["Resources"] for node in connected_ray().nodes() if node["Alive"]]
        places, each = count_places(nodes, self._resources), describe_resources(self._resources)
        if places < self._wanted:
            return f"The cluster has a place for {places} of the run's {self._wanted} remote actors, at {each} each."
        if longest_wait > _SECONDS_TO_PLACE:
            return f"Some of the run's remote actors get no place, at {each} each. Other jobs may hold the cluster."
        return ""

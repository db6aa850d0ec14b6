"""What envs report besides their steps: restarts, and the values of `info`."""

import logging

from oribi.envs.batched import EnvEvents
from oribi.errors import RunFailed
from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.monitoring.tally import Tally, means_over_hosts

_log = logging.getLogger("oribi")


class EnvMonitor(Component):
    """`max_restarts` is a budget for this host and this start of the run."""

    def __init__(self, info_keys: tuple[str, ...], max_restarts: int) -> None:
        self._info_keys, self._max_restarts = info_keys, max_restarts
        self._budget_used = 0
        self._warned_of: set[str] = set()
        self._restarts = Tally()
        self._unreported = EnvEvents()

    def add(self, events: EnvEvents) -> None:
        """Logs each restart and each new warning, and raises at a restart beyond the budget."""
        for text in events.warnings:
            if text not in self._warned_of:
                self._warned_of.add(text)
                _log.warning(text)
        for fault in events.faults:
            if self._budget_used >= self._max_restarts:
                raise RunFailed(f"Envs have failed more than max_restarts={self._max_restarts} times. {fault}")
            self._budget_used += 1
            self._restarts.add(1)
            _log.warning(f"Restart {self._budget_used} of at most {self._max_restarts}: {fault}")
        self._unreported.merge(events)

    def get_state(self) -> State:
        return State({"env_restarts": self._restarts.total})

    def set_state(self, stored: StoredState) -> None:
        self._restarts = Tally(stored.numbers["env_restarts"])

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        events, self._unreported = self._unreported, EnvEvents()
        means = means_over_hosts(hosts, {f"info/{key}": events.info[key] for key in self._info_keys})
        return {"env_restarts": self._restarts.sync(hosts)} | means

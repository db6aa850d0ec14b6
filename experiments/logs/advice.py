"""The listener that says why a run is not learning, once for each reason."""

import logging
from collections.abc import Mapping
from typing import Any

from oribi.experiments.diagnosis import Diagnosis
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Listener, Report

_PATIENCE = 0.2  # the share of a run in which it says nothing
_log = logging.getLogger("oribi")


class Advice(Listener):
    """`settings` are the agent's. `name` tells the run from any others that train beside it."""

    def __init__(self, name: str, settings: Mapping[str, Any], total_steps: int, earlier: list[Report]) -> None:
        self._name, self._settings, self._first_step = name, settings, _PATIENCE * total_steps
        self._diagnosis, self._said = Diagnosis(), set[str]()
        for report in earlier:
            self._diagnosis.add(report)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._diagnosis.add(report)
        if report["step"] < self._first_step:
            return
        for kind, line in self._diagnosis.faults(self._settings).items():
            if kind not in self._said:
                self._said.add(kind)
                _log.warning(f"{self._name}, step {report['step']:,}: {line}")

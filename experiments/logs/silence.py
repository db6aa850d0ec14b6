"""The listener that warns, at the end of a run, of what should have happened and never did."""

import logging

from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Listener, Report

_log = logging.getLogger("oribi")


class SilenceWarnings(Listener):
    """It looks for a first update, and for each of `info_keys`."""

    def __init__(self, total_steps: int, info_keys: tuple[str, ...], earlier: list[Report]) -> None:
        self._total_steps = total_steps
        self._unseen = [key for key in info_keys if not any(f"info/{key}" in report for report in earlier)]

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._unseen = [key for key in self._unseen if f"info/{key}" not in report]
        if report["step"] < self._total_steps:
            return
        if not report["updates"]:
            _log.warning("The run ended before its first update. Raise steps, or lower num_envs or replay_min_size.")
        for key in self._unseen:
            _log.warning(f"info_keys names {key!r}, but no step's info had that key, or no episode has ended.")

"""Reports of metrics, and the listeners that receive them: progress bars, logs, checkpoints and evaluation.

A report is a dict with the metrics of every component of a run. The `Reporter` decides between rounds when one is due.
"""

import contextlib
import math
from typing import TYPE_CHECKING, Any

from oribi.errors import OribiError, RunFailed
from oribi.runtime.hosts import Hosts
from oribi.runtime.metrics import is_reserved

if TYPE_CHECKING:
    from oribi.runtime.loop import TrainingLoop

Report = dict[str, Any]


class Listener:
    """A receiver of reports, such as a log. Its methods are called between rounds, in the training loop's thread."""

    every: int | None = None  # It needs a report whenever the steps pass a multiple of this, the same on every host.

    def wants_report(self) -> bool:
        """Whether the listener needs a report after the next round. If so on one host, all make one."""
        return False

    def on_round(self, steps: int) -> None:
        """Receives the count of steps after every round."""

    def on_report(self, report: Report, hosts: Hosts) -> None:
        """Receives a report, at the same time as on all of `hosts`. Later listeners see whatever it adds."""

    def on_addition(self, report: Report, added: dict[str, float]) -> None:
        """Receives the values that the user has added to the last report, which by now includes them."""

    def on_save(self, last_report: Report) -> None:
        """Is called when the user wants the run saved now."""

    def on_stop(self, last_report: Report, alone: bool) -> None:
        """Is called when training has ended for any reason, with its state whole. If `alone`, a host was lost."""

    def close(self) -> None:
        """Lets go of the listener's files and threads. Unlike `on_stop`, this is always called."""


class Reporter:
    """Makes a report every `report_every` steps, at the end, and whenever a listener needs one."""

    def __init__(
        self, loop: "TrainingLoop", hosts: Hosts, listeners: list[Listener], report_every: int, earlier: list[Report]
    ) -> None:
        self.loop, self.reports = loop, list(earlier)
        self._hosts, self._listeners = hosts, listeners
        self._periods = [report_every, *(listener.every for listener in listeners if listener.every)]
        self._has_reported = False  # in this start of the run
        self._added_names: set[str] = set()
        self._for_the_next: dict[str, float] = {}

    def wants_report(self) -> bool:
        """Whether a listener on this host needs a report after the next round."""
        return any(listener.wants_report() for listener in self._listeners)

    def steps_until_due(self) -> int:
        """The steps to the next multiple of a period, or to the run's end."""
        progress = self.loop.progress
        return min(progress.total_steps - progress.steps, *(every - progress.steps % every for every in self._periods))

    def after_round(self, report_wanted: bool) -> Report | None:
        """Tells the listeners of the round, and returns a report if one was due. All hosts call this together."""
        progress = self.loop.progress
        for listener in self._listeners:
            listener.on_round(progress.steps)
        due = report_wanted or progress.finished or any(map(progress.passed_multiple_of, self._periods))
        return self.report() if due else None

    def report(self) -> Report | None:
        """Makes a report, unless no step was taken since the last. All hosts call this together."""
        return self._report(self._hosts)

    def add(self, values: dict[str, float]) -> None:
        """Adds the user's own values to the report of the present step, or to the next if none was made of it."""
        for name in values:
            if is_reserved(name) or (self._has_reported and name in self.reports[-1] and name not in self._added_names):
                raise OribiError(f"Reports already have a metric {name!r}. Log yours under another name.")
        self._added_names |= set(values)
        if not self._has_reported:
            self._for_the_next |= values
            return
        self.reports[-1] |= values
        for listener in self._listeners:
            listener.on_addition(self.reports[-1], values)

    def save(self) -> None:
        """Has the listeners save the run, and waits for them."""
        for listener in self._listeners:
            listener.on_save(self.reports[-1] if self.reports else {})

    def stop(self, alone: bool) -> None:
        """Reports what this host alone knows of any last steps, and tells the listeners that training has ended.

        After a host is lost, nothing is evaluated.
        """
        if alone:
            for component in self.loop:
                component.abandon()
            self._listeners = [listener for listener in self._listeners if not listener.every]  # It needs the devices.
        with contextlib.suppress(RunFailed):  # A log that cannot be written must not cost the checkpoint.
            self._report(Hosts())
        for listener in self._listeners:
            listener.on_stop(self.reports[-1] if self.reports else {}, alone)

    def _report(self, hosts: Hosts) -> Report | None:
        if not self.loop.progress.has_news:
            return None
        report: Report = {}
        for component in self.loop:
            report |= {name: value for name, value in component.take_metrics(hosts).items() if math.isfinite(value)}
        report |= self._for_the_next
        self._has_reported, self._for_the_next = True, {}
        self.reports.append(report)
        for listener in self._listeners:
            listener.on_report(report, hosts)
        return report

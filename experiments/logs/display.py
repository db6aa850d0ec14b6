"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import sys
import time
from typing import Any

from oribi.experiments.terminal import say
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Listener, Report

_SECONDS_BETWEEN_LINES = 5.0


class Display(Listener):
    """For a run of `total` steps that is now at `start`. A quiet one shows nothing."""

    def __init__(self, total: int, start: int, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        self._status, self._last_line = "", 0.0
        self._bar: Any = None
        if not quiet and sys.stderr.isatty():
            self._bar = _make_bar()
            self._task = self._bar.add_task("", total=total, completed=start)

    def say(self, text: str) -> None:
        """Prints a message."""
        if not self._quiet:
            say(text)

    def on_round(self, steps: int) -> None:
        if self._bar:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                self._bar.start()
            self._bar.update(self._task, completed=steps, description=self._status)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        step, rate = report["step"], report["steps_per_second"]
        score = f"{report['episode_return']:,.2f}" if "episode_return" in report else "-"
        self._status = f"return {score}  {rate:,.0f} steps/s"
        self.on_round(step)
        if not self._bar and (step == self._total or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            left = datetime.timedelta(seconds=round((self._total - step) / max(rate, 1e-3)))
            self.say(f"step {step:,}/{self._total:,}  {self._status}  {left} left")

    def on_stop(self, last_report: Report, alone: bool) -> None:
        self.close()  # so that what later listeners print comes below the bar

    def close(self) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()


def _make_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.BarColumn(),
        "{task.completed:,.0f}/{task.total:,} steps",
        "{task.description}",
        progress.TimeRemainingColumn(),
        "left",
        console=console.Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )


def format_rows(rows: dict[str, str]) -> str:
    """Lines of a label and its text, in two columns."""
    indent = max(12, *map(len, rows))
    return "\n".join(f"{label:<{indent}}  {text}" for label, text in rows.items())

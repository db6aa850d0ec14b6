"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import datetime
import sys
import time
from typing import Any

_SECONDS_BETWEEN_LINES = 5.0


class Display:
    def __init__(self, total: int, start: int, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        self._status, self._last_line = "", 0.0
        self._bar: Any = None
        if not quiet and sys.stderr.isatty():
            from rich import console, progress

            columns = progress.BarColumn(), "{task.completed:,.0f}/{task.total:,} steps", "{task.description}"
            self._bar = progress.Progress(
                *columns,
                progress.TimeRemainingColumn(),
                "left",
                console=console.Console(stderr=True),
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=total, completed=start)

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text, file=sys.stderr, flush=True)

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.start()
            self._bar.update(self._task, completed=step, description=self._status)

    def report(self, report: dict[str, Any]) -> None:
        score = f"{report['episode_return']:,.2f}" if "episode_return" in report else "-"
        self._status = f"return {score}  {report['steps_per_second']:,.0f} steps/s"
        step = report["step"]
        self.advance(step)
        if not self._bar and (step == self._total or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            left = datetime.timedelta(seconds=round((self._total - step) / max(report["steps_per_second"], 1e-3)))
            self.say(f"step {step:,}/{self._total:,}  {self._status}  {left} left")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

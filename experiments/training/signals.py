"""Signals that ask a run to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
EXIT_FAILED, EXIT_REFUSED, EXIT_PREEMPTED, EXIT_CTRL_C = 1, 2, 75, 130


def stop_for(number: int) -> BaseException:
    """What leaves the program after that signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(EXIT_PREEMPTED)


class StopSignals:
    """Inside `deferred()` a signal is noted for the loop to act on. Elsewhere, or when repeated, it raises."""

    def __init__(self) -> None:
        self.received = 0
        self._deferring = False
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def uninstall(self) -> None:
        while self._previous and threading.current_thread() is threading.main_thread():
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def _handle(self, number: int, frame: Any) -> None:
        insisting = self.received == number == signal.SIGINT
        self.received = number
        if insisting or not self._deferring:
            raise stop_for(number)


def exit_at_once_on_stop() -> None:
    """For while there is nothing to save. An exception raised inside an import can crash an extension module."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: os._exit(EXIT_CTRL_C if number == signal.SIGINT else EXIT_PREEMPTED))

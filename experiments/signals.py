"""Signals that ask a run to save and stop, and the exit codes that follow from them.

While `StopSignals` is open, such a signal raises an exception. During training it is deferred, so that the run can
finish its round and save first.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from oribi.errors import FromSignal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
EXIT_FAILED, EXIT_REFUSED, EXIT_PREEMPTED, EXIT_CTRL_C = 1, 2, 75, 130

# A process has one handler for each signal, so all open `StopSignals` share it.
_listening: list["StopSignals"] = []
_earlier_handlers: dict[int, Any] = {}


class Preempted(FromSignal, SystemExit):
    """Exits with the code that asks a cluster's scheduler to start the program again."""


class Interrupted(FromSignal):
    """Raised by a signal inside `StopSignals.interruptible`."""


def stop_for(number: int, *, alone: bool = False) -> BaseException:
    """The exception that ends the program after that signal. `alone` means that other hosts have not agreed to stop."""
    error = KeyboardInterrupt() if number == signal.SIGINT else Preempted(EXIT_PREEMPTED)
    vars(error)["alone"] = alone  # A subclass of KeyboardInterrupt would change Python's exit code.
    return error


def stops_alone(error: BaseException) -> bool:
    """Whether an exception came from `stop_for` with `alone` set."""
    return bool(vars(error).get("alone"))


class StopSignals:
    """Handles the stop signals throughout a `with` block in the main thread. Blocks may overlap in any order.

    Inside `deferred()` a signal is only noted in `received`. Elsewhere it raises too, and so does a second Ctrl-C.
    """

    def __init__(self) -> None:
        self.received = 0
        self.deferring = False
        self.interrupting = False

    def __enter__(self) -> Self:
        if _in_main_thread():
            _listening.append(self)
            for number in _handled_signals():
                earlier = signal.signal(number, _handle)
                if earlier is not _handle:
                    _earlier_handlers[number] = signal.SIG_DFL if earlier is None else earlier
        return self

    def __exit__(self, *exception: object) -> None:
        if self in _listening:
            _listening.remove(self)
            if not _listening and _in_main_thread():
                _put_handlers_back()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A block that a signal must not break into."""
        before, self.deferring = self.deferring, True
        try:
            yield
        finally:
            self.deferring = before

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """A part of a deferred block that a signal ends at once, wherever it is stuck, by raising `Interrupted`."""
        self.interrupting = True
        try:
            if self.received:
                raise Interrupted
            yield
        finally:
            self.interrupting = False


def _handle(number: int, frame: Any) -> None:
    if not _listening:  # The last block ended in another thread, which may not set handlers.
        _put_handlers_back()
        signal.raise_signal(number)
        return
    deferring = [listener for listener in _listening if listener.deferring]
    second_ctrl_c = any(listener.received == number == signal.SIGINT for listener in deferring)
    for listener in _listening:
        listener.received = number
    if second_ctrl_c or not deferring:
        raise stop_for(number, alone=True)
    for listener in deferring:
        if listener.interrupting:
            listener.interrupting = False  # A second signal must not break into the tidying up.
            raise Interrupted


def _handled_signals() -> list[signal.Signals]:
    """The stop signals, without SIGHUP under nohup, where a closed terminal is no reason to stop."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


def _put_handlers_back() -> None:
    for number, earlier in _earlier_handlers.items():
        if signal.getsignal(number) is _handle:  # One that the user has set since then stays.
            signal.signal(number, earlier)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def exit_at_once_on_stop() -> None:
    """Makes a stop signal exit without an exception, for the time in which there is nothing to save.

    An exception that is raised inside an import can crash an extension module.
    """
    for number in _handled_signals():
        signal.signal(number, lambda number, _: os._exit(EXIT_CTRL_C if number == signal.SIGINT else EXIT_PREEMPTED))

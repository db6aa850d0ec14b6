"""Telling a signal from an error, when either may be raised in the middle of a user's code."""

import threading


class FromSignal(BaseException):
    """Raised by Oribi's signal handler."""


def is_interruption(error: BaseException) -> bool:
    """Whether it comes from a signal. Anything else, even SystemExit, is the fault of the code that raised it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return isinstance(error, FromSignal) or (isinstance(error, KeyboardInterrupt) and in_main_thread)

"""Oribi's exceptions, and helpers for writing their messages."""

import difflib
import threading
from collections.abc import Iterable


class OribiError(Exception):
    """A refusal or a failure, whose message names the cause and the remedy. Users need to catch only this class."""


class RunFailed(OribiError):
    """A failure after training has started."""


class HostLost(RunFailed):
    """Another host has died or is stuck, so nothing that needs all hosts can finish."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Lost touch with another host: {cause}. The same command resumes from the last checkpoint.")


class FromSignal(BaseException):
    """The base of the exceptions that Oribi's signal handler raises."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the nearest known name, or nothing if none is near."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The first line of a library's error, which may run to pages, for quoting in one of Oribi's messages."""
    return str(error).partition("\n")[0][:300]


def format_bytes(count: float) -> str:
    """A number of bytes as text, in MB or GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def is_interruption(error: BaseException) -> bool:
    """Whether an exception comes from a signal, which may arrive in the middle of a user's code.

    Any other exception, even SystemExit, is the fault of the code that raised it.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    return isinstance(error, FromSignal) or (isinstance(error, KeyboardInterrupt) and in_main_thread)

"""The one exception that users catch, and help in wording it.

Telling a signal from an error, when either may be raised in the middle of a user's code.
"""

import difflib
import threading
from collections.abc import Iterable


class OribiError(Exception):
    """A refusal or a failure. Its message names the cause and the remedy."""


class RunFailed(OribiError):
    """Training had started and could not go on."""


class HostLost(RunFailed):
    """Another host has died or is stuck, so nothing that needs all hosts can finish."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Lost touch with another host: {cause}. The same command resumes from the last checkpoint.")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the nearest known name, or nothing if none is near."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The start of a library's error, which may run to pages, for use inside a message of ours."""
    return str(error).partition("\n")[0][:300]


def format_bytes(count: float) -> str:
    """A size in MB or GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


class FromSignal(BaseException):
    """Raised by Oribi's signal handler."""


def is_interruption(error: BaseException) -> bool:
    """Whether it comes from a signal. Anything else, even SystemExit, is the fault of the code that raised it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return isinstance(error, FromSignal) or (isinstance(error, KeyboardInterrupt) and in_main_thread)

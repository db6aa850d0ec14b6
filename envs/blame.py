"""Errors in a user's envs, as messages that say which env it was."""

import traceback

from oribi.errors import OribiError
from oribi.interruptions import is_interruption


class EnvRaised(OribiError):
    """The env's own code raised, which a restart may cure. A broken contract is a plain OribiError."""


def blame(error: BaseException, where: str) -> BaseException:
    """What to raise in place of the error that is being handled. A signal's stays as it is."""
    if is_interruption(error):
        return error
    if isinstance(error, OribiError):
        blamed = OribiError(f"{where}: {error}")
        blamed.__suppress_context__ = True
    else:
        blamed = EnvRaised(f"{where} raised an error:\n{traceback.format_exc().rstrip()}")
        blamed.__cause__ = error
    return blamed

"""Changes to the user's process, which are put back. Their blocks may overlap in any order, as open trainers do.

Waiting for a call that may never return.
"""

import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

_keeps_import_folders = False


class SharedChange:
    """A change that is made when its first holder comes, and undone when its last one leaves."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._change = change
        self._undo = contextlib.ExitStack()
        self._holders = 0
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A block throughout which the change is in force."""
        with self._lock:
            if not self._holders:
                self._undo.enter_context(self._change())
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()


def import_from_working_directory_on_demand() -> None:
    """For the command line: the working directory is on `sys.path` only from when a user's module is named.

    That directory may hold a stranger's runs, and libraries import many optional modules, which it could supply.
    """
    global _keeps_import_folders
    _keeps_import_folders = True
    if not sys.flags.safe_path and sys.path[0] in ("", os.getcwd()):  # as under python -m
        del sys.path[0]


@contextlib.contextmanager
def importing_from(*folders: str) -> Iterator[None]:
    """A block in which those folders are at the end of `sys.path`."""
    sys.path.extend(folders)
    try:
        yield
    finally:
        for folder in () if _keeps_import_folders else folders:
            # By identity, so that an equal entry of the user's own stays where it is.
            places = [index for index, entry in enumerate(sys.path) if entry is folder]
            if places:
                del sys.path[places[-1]]


@contextlib.contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """A block in which an environment variable has that value, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)


Result = TypeVar("Result")
_POLL_SECONDS = 0.1


def call_watched(function: Callable[[], Result], watch: Callable[[], None] = lambda: None) -> Result:
    """Calls it in another thread, so that this one still handles signals.

    `watch` is called ten times a second meanwhile. If it or a signal's handler raises, the call is left behind.
    """
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, name="oribi-waiting", daemon=True).start()
    while not concurrent.futures.wait([outcome], _POLL_SECONDS).done:
        watch()
    return outcome.result()

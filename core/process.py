"""The user's process: helper threads, temporary changes, and the versions of its libraries.

Oribi runs inside other people's programs, so whatever it changes in the process, such as `sys.path` or an environment
variable, it puts back. Several trainers may be open at once, so such blocks may overlap and end in any order.
"""

import concurrent.futures
import contextlib
import functools
import importlib.metadata
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")
_POLL_SECONDS = 0.1
_keeps_import_folders = False


class SerialExecutor:
    """Runs calls one after another, in a thread of its own that starts with the first call.

    The thread is a daemon, unlike a `ThreadPoolExecutor`'s, so a call that is stuck on a device or in an env does not
    keep the process from exiting.
    """

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[concurrent.futures.Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> concurrent.futures.Future[Result]:
        """Calls the function after all earlier calls. The future gets its result, or whatever it raises."""
        outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()
        self._calls.put((outcome, lambda: function(*arguments)))
        if self._thread.ident is None:
            self._thread.start()
        return outcome

    def shutdown(self, wait: float | None = 0.0) -> bool:
        """Lets the thread end after the calls so far, and waits up to `wait` seconds. Returns whether it has ended."""
        self._calls.put(None)
        if self._thread.is_alive():
            self._thread.join(wait)
        return not self._thread.is_alive()

    def _work(self) -> None:
        for outcome, call in iter(self._calls.get, None):
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)


def call_watched(function: Callable[[], Result], watch: Callable[[], None] = lambda: None) -> Result:
    """Calls a function that may never return in another thread, so that this thread still handles signals.

    `watch` is called ten times a second meanwhile. If `watch` or a signal handler raises, the call is abandoned.
    """
    executor = SerialExecutor("oribi-waiting")
    outcome = executor.submit(function)
    executor.shutdown()
    while not concurrent.futures.wait([outcome], _POLL_SECONDS).done:
        watch()
    return outcome.result()


class SharedChange:
    """A reference-counted change to the process: the first holder makes it, and the last one to leave undoes it."""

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
    """Keeps the working directory off `sys.path` until the user names a module in it. The command line calls this.

    The directory may hold a stranger's runs, which could supply any of the optional modules that libraries import.
    """
    global _keeps_import_folders
    _keeps_import_folders = True
    if not sys.flags.safe_path and sys.path[0] in ("", os.getcwd()):  # as under python -m
        del sys.path[0]


@contextlib.contextmanager
def importing_from(*folders: str) -> Iterator[None]:
    """A block in which the given folders are at the end of `sys.path`."""
    sys.path.extend(folders)
    try:
        yield
    finally:
        for folder in () if _keeps_import_folders else folders:
            # By identity, so that an equal entry of the user's own stays where it is.
            indices = [index for index, entry in enumerate(sys.path) if entry is folder]
            if indices:
                del sys.path[indices[-1]]


@contextlib.contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """A block in which an environment variable has the given value, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)


@functools.cache
def installed_versions(*libraries: str) -> dict[str, str]:
    """The version of each of the given libraries that is installed, by name. None of them is imported."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in libraries}
    return {name: distribution.version for name, distribution in found.items() if distribution}

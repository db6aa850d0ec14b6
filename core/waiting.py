"""Waiting for a call that may never return."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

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

"""Work that is done in the order in which it is asked for, whether in another thread or not."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from oribi.waiting import Result

_STOPPING_SECONDS = 30.0


class Errands:
    """A serial executor. Once a call has failed, so do all later ones, so nobody need wait just to hear of an error.

    Its thread is a daemon, unlike a `ThreadPoolExecutor`'s, because a call may wait for ever on a blocked device.
    """

    def __init__(self, threaded: bool) -> None:
        self._threaded = threaded
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="oribi-replay_0", daemon=True)

    def start(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Calls the function after all earlier errands. Without a thread, that is now."""
        outcome: Future[Result] = Future()
        if not self._threaded:
            outcome.set_result(function(*arguments))
            return outcome
        if self._thread.ident is None:
            self._thread.start()
        self._calls.put((outcome, lambda: function(*arguments)))
        return outcome

    def abandon(self) -> None:
        """Lets the thread end after the errands that were started. Later ones run at once, without waiting for them."""
        self._threaded = False
        self._calls.put(None)

    def close(self) -> None:
        """Ends the thread, and waits for it unless it is stuck."""
        self.abandon()
        if self._thread.is_alive():
            self._thread.join(_STOPPING_SECONDS)

    def _work(self) -> None:
        failure = None
        for outcome, call in iter(self._calls.get, None):
            try:
                if failure:
                    raise failure
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(failure := error)

"""Work that is done in the order in which it is asked for, whether in another thread or not."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from oribi.waiting import Result


class Errands:
    """Once one has failed, so do all later ones. Nobody need wait for an errand just to hear of its error."""

    def __init__(self, threaded: bool) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="oribi-replay") if threaded else None
        self._failure: Exception | None = None

    def start(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Calls the function after all earlier errands. Without a thread, that is now."""
        if self._thread:
            return self._thread.submit(self._run, function, *arguments)
        done: Future[Result] = Future()
        done.set_result(function(*arguments))
        return done

    def close(self) -> None:
        """Finishes those that were started, and ends the thread."""
        thread, self._thread = self._thread, None
        if thread:
            thread.shutdown()

    def _run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._failure:
            raise self._failure
        try:
            return function(*arguments)
        except Exception as error:
            self._failure = error
            raise

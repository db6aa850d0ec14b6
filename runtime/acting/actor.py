"""One actor thread."""

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import jax

from oribi.runtime.acting.collector import EnvCall, Snapshot, Unroll
from oribi.runtime.acting.rollouts import Rollout

_STOPPING_SECONDS = 5.0

Ticket = Callable[[], Unroll]  # leave to collect one unroll, which calling it does
Outbox = queue.Queue[tuple["Actor", Unroll | BaseException]]


class Actor:
    """Spends a ticket on each unroll, and puts the unroll in its outbox. An error goes there too, and ends it."""

    def __init__(self, rollout: Rollout, outbox: Outbox, jit: bool) -> None:
        self.rollout = rollout
        self.error: BaseException | None = None
        self._outbox, self._jit = outbox, jit
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=f"oribi-actor-{rollout.assignment.envs[0]}", daemon=True)

    def start(self) -> None:
        """Starts the thread, which waits for its first ticket."""
        self._thread.start()

    def warm_up(self, snapshot: Snapshot, compiling: threading.Lock) -> None:
        """Has the thread compile while it holds the lock. Actors that compiled at once would each do the work."""

        def job() -> None:
            with compiling:
                self.rollout.warm_up(snapshot)

        self._jobs.put(job)

    def give(self, ticket: Ticket) -> None:
        """Allows one more unroll."""
        self._jobs.put(lambda: self._outbox.put((self, ticket())))

    def call_envs(self, call: EnvCall) -> concurrent.futures.Future[list[Any]]:
        """Has the thread make the call once it has spent its tickets. A failure goes to the future alone."""
        results: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()

        def job() -> None:
            try:
                results.set_result(self.rollout.envs.call(call.name, *call.args, **call.kwargs))
            except Exception as error:
                results.set_exception(error)

        self._jobs.put(job)
        return results

    def interrupt(self) -> None:
        """Asks the thread to stop, without waiting for it."""
        self._stopping = True
        self.rollout.interrupt()
        self._jobs.put(None)

    def join(self) -> None:
        """Waits for the thread, because its envs must outlive it. It gives up only on envs that may hang for ever."""
        deadline = time.monotonic() + _STOPPING_SECONDS
        while self._thread.is_alive() and not (self.rollout.envs.may_hang and time.monotonic() > deadline):
            self._thread.join(0.1)

    def _run(self) -> None:
        try:
            with jax.disable_jit(not self._jit):
                while (job := self._jobs.get()) and not self._stopping:
                    self.rollout.stopwatch.lap("wait")
                    job()
        except BaseException as error:
            self.error = error
            self._outbox.put((self, error))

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

_STOPPING_SECONDS = 5.0  # for envs that may hang
_MOST_STOPPING_SECONDS = 30.0  # for any thread, which a lost host may block on a device

Ticket = Callable[[], Unroll]  # leave to collect one unroll, which calling it does
Outbox = queue.Queue[tuple["Actor", Unroll | BaseException]]


class Actor:
    """Spends a ticket on each unroll, and puts the unroll in its outbox. An error goes there too, and ends it."""

    def __init__(self, rollout: Rollout, outbox: Outbox, jit: bool) -> None:
        self.rollout = rollout
        self.error: BaseException | None = None
        self._outbox, self._jit = outbox, jit
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopping_since: float | None = None
        self._thread = threading.Thread(target=self._run, name=f"oribi-actor-{rollout.assignment.envs[0]}", daemon=True)

    def start(self) -> None:
        """Starts the thread, which waits for its first ticket."""
        self._thread.start()

    def warm_up(self, snapshot: Snapshot, compiling: threading.Lock) -> None:
        """Has the thread compile while it holds the lock. Actors that compiled at once would each do the work."""

        def job() -> None:
            with compiling:
                self.rollout.warm_up(snapshot)
            self.rollout.stopwatch.skip()

        self._jobs.put(job)

    def give(self, ticket: Ticket) -> None:
        """Allows one more unroll."""

        def job() -> None:
            began = time.monotonic()
            unroll = ticket()
            self._outbox.put((self, unroll._replace(seconds=time.monotonic() - began)))

        self._jobs.put(job)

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
        self._stopping_since = time.monotonic()
        self.rollout.interrupt()
        self._jobs.put(None)

    def close(self) -> None:
        """Waits for the interrupted thread, up to a deadline, and closes the envs.

        Envs that cannot hang stay open under a thread that is stuck, because closing them could crash the process.
        """
        envs = self.rollout.envs
        if self._thread.is_alive():
            patience = _STOPPING_SECONDS if envs.may_hang else _MOST_STOPPING_SECONDS
            self._thread.join((self._stopping_since or 0) + patience - time.monotonic())
        if envs.may_hang or not self._thread.is_alive():
            envs.close()

    def _run(self) -> None:
        try:
            with jax.disable_jit(not self._jit):
                while (job := self._jobs.get()) and self._stopping_since is None:
                    self.rollout.stopwatch.lap("wait")
                    job()
        except BaseException as error:
            self.error = error
            self._outbox.put((self, error))

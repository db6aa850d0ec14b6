"""One actor thread."""

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from oribi.runtime.acting.act import Behaviour
from oribi.runtime.acting.collector import EnvCall, Snapshot, Unroll
from oribi.runtime.acting.rollouts import Rollout
from oribi.runtime.hardware.placement import first_replica
from oribi.trees import Tree

_STOPPING_SECONDS = 5.0

Ticket = Callable[[], Snapshot]  # leave to collect one unroll, with the snapshot that it returns by then
Outbox = queue.Queue[tuple["Actor", Unroll | BaseException]]


class Actor:
    """Spends a ticket on each unroll, and puts the unroll in its outbox. An error goes there too, and ends it."""

    def __init__(self, rollout: Rollout, envs: np.ndarray, env_position: np.ndarray, outbox: Outbox, jit: bool) -> None:
        self.rollout = rollout
        self.error: BaseException | None = None
        self._envs, self._outbox, self._jit = envs, outbox, jit
        self._env_position = jax.device_put(env_position, rollout.device)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=f"oribi-actor-{envs[0]}", daemon=True)

    def start(self) -> None:
        """Starts the thread, which waits for its first ticket."""
        self._thread.start()

    def give(self, ticket: Ticket) -> None:
        """Allows one more unroll."""
        self._jobs.put(lambda: self._outbox.put((self, self._collect(ticket()))))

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

    def _collect(self, snapshot: Snapshot) -> Unroll:
        clock = jax.device_put(snapshot.clock, self.rollout.device)
        trajectory = self.rollout.collect(Behaviour(self._own_replica(snapshot.params), clock, self._env_position))
        return Unroll(self._envs, trajectory, snapshot, self.rollout.envs.take_events())

    def _own_replica(self, params: Tree) -> Tree:
        params = first_replica(params)
        already_there = jax.tree.leaves(params)[0].device == self.rollout.device
        return params if already_there else jax.device_put(params, self.rollout.device)

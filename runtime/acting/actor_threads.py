"""Actor threads, and the tickets that bound how far they run ahead of the learner."""

import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from oribi.envs.batched import EnvEvents
from oribi.runtime.acting.act import Briefing
from oribi.runtime.acting.rollouts import SteppedRollout
from oribi.runtime.settings import RuntimeSettings
from oribi.steps import Trajectory
from oribi.trees import Tree

_STOPPING_SECONDS = 5.0


class Snapshot(NamedTuple):
    """The learner at one moment."""

    params: Tree  # replicated over the learner's devices
    rewards: Tree  # their running moments
    updates: int
    clock: np.ndarray


class Unroll(NamedTuple):
    actor: int
    trajectory: Trajectory
    snapshot: Snapshot  # what it was collected with
    events: EnvEvents


class Actors:
    """An actor spends a ticket on each unroll, and gets one back when the learner has used an unroll of its own.

    With fixed pacing a ticket carries the parameters to act with, and the learner takes one unroll from each actor
    in turn, so nothing depends on timing. With free pacing actors use the newest parameters and go unordered.
    """

    def __init__(self, rollouts: list[SteppedRollout], env_positions: list[np.ndarray], settings: RuntimeSettings):
        self.rollouts, self._settings = rollouts, settings
        self._free = settings.pacing == "free"
        self._tickets: list[queue.SimpleQueue[Snapshot | None]] = [queue.SimpleQueue() for _ in rollouts]
        # Not SimpleQueue: its get waits for ever if a signal's handler returns after the timeout has passed.
        self._outboxes: list[queue.Queue[Unroll]] = [queue.Queue() for _ in range(1 if self._free else len(rollouts))]
        self._error: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._run, args=(index, position), name=f"oribi-actor-{index}", daemon=True)
            for index, position in enumerate(env_positions)
        ]

    def start(self, snapshot: Snapshot) -> None:
        self._newest = snapshot
        for tickets, thread in zip(self._tickets, self._threads, strict=True):
            for _ in range(self._settings.lag + 1):
                tickets.put(snapshot)
            thread.start()

    def receive(self, give_up: Callable[[], bool]) -> list[Unroll]:
        """The next round's unrolls, or none if `give_up` says so first. Raises any actor's error."""
        unrolls: list[Unroll] = []
        while len(unrolls) < len(self._outboxes):
            try:
                unrolls.append(self._outboxes[len(unrolls)].get(timeout=0.05))
            except queue.Empty:
                if self._error and (self._free or self._outboxes[len(unrolls)].empty()):
                    raise self._error from self._error.__cause__
                if give_up():
                    return []
        if self._error and self._free:  # The other actors would otherwise keep the queue full for ever.
            raise self._error
        return unrolls

    def release(self, used: list[Unroll], snapshot: Snapshot) -> None:
        self._newest = snapshot
        for unroll in used:
            self._tickets[unroll.actor].put(snapshot)

    def stop(self) -> None:
        for rollout, tickets in zip(self.rollouts, self._tickets, strict=True):
            rollout.stopping.set()
            rollout.envs.interrupt()
            tickets.put(None)
        for rollout, thread in zip(self.rollouts, self._threads, strict=True):
            # Compiled code always returns, and its pool must outlive it. Only an env in this process can be stuck.
            deadline = time.monotonic() + _STOPPING_SECONDS
            while thread.is_alive() and not (rollout.envs.may_hang and time.monotonic() > deadline):
                thread.join(0.1)

    def _run(self, index: int, env_position: np.ndarray) -> None:
        rollout = self.rollouts[index]
        try:
            position = jax.device_put(env_position, rollout.device)
            with jax.disable_jit(not self._settings.jit):
                while (ticket := self._tickets[index].get()) and not rollout.stopping.is_set():
                    snapshot = self._newest if self._free else ticket
                    rollout.stopwatch.lap("wait")
                    params = jax.tree.map(lambda x: x.addressable_data(0), snapshot.params)
                    if jax.tree.leaves(params)[0].device != rollout.device:
                        params = jax.device_put(params, rollout.device)
                    clock = jax.device_put(snapshot.clock, rollout.device)
                    trajectory = rollout.collect(Briefing(params, clock, position))
                    unroll = Unroll(index, trajectory, snapshot, rollout.envs.take_events())
                    self._outboxes[0 if self._free else index].put(unroll)
        except BaseException as error:
            self._error = self._error or error

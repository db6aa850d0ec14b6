"""The collector that acts in threads of the learner's process."""

import concurrent.futures
import contextlib
import queue
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from oribi.runtime.acting.act import Act
from oribi.runtime.acting.actor import Actor, Outbox, Ticket
from oribi.runtime.acting.collector import Collector, EnvCall, Snapshot, Unroll
from oribi.runtime.acting.recipe import ActorRecipe
from oribi.runtime.acting.rollouts import Rollout
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.monitoring.stopwatch import WaitingShare
from oribi.runtime.settings import RuntimeSettings

_POLL_SECONDS = 0.05


class ActorThreads(Collector):
    """An actor starts with `lag + 1` tickets, and gets one back whenever the learner has used an unroll of its own.

    With fixed pacing a ticket carries the parameters to act with, and a round is one unroll from each actor in turn,
    so nothing depends on timing. With free pacing actors use the newest parameters, and a round is whichever unroll
    comes first.
    """

    def __init__(self, recipes: list[ActorRecipe], devices: list[Any], act: Act, settings: RuntimeSettings) -> None:
        self._recipes, self._devices, self._act, self._settings = recipes, devices, act, settings
        self._free = settings.pacing == "free"
        # Not SimpleQueue, whose `get` waits for ever if a signal's handler returns after the timeout has passed.
        self._outboxes: list[Outbox] = [queue.Queue() for _ in range(1 if self._free else len(recipes))]
        self._actors: list[Actor] = []
        self._in_last_round: list[Actor] = []
        self._latest_seconds: dict[Actor, float] = {}  # that each actor took for its latest unroll
        self._has_begun = False
        self._open_envs = contextlib.ExitStack()
        self._waiting_share = WaitingShare()

    def start(self, snapshot: Snapshot, first_step: int, calls: Sequence[EnvCall] = ()) -> None:
        self._newest, compiling = snapshot, threading.Lock()
        for recipe, device in zip(self._recipes, self._devices, strict=True):
            rollout = self._open(recipe, device, first_step, calls)
            self._actors.append(Actor(rollout, self._outboxes[0 if self._free else recipe.number], self._settings.jit))
            self._open_envs.callback(self._actors[-1].close)
        for actor in self._actors:
            actor.warm_up(snapshot, compiling)
            actor.start()
        if not self.awaited_calls:
            self._begin()

    def collect(self, give_up: Callable[[], bool]) -> list[Unroll]:
        self._begin()
        self._in_last_round = []
        unrolls: list[Unroll] = []
        while len(unrolls) < len(self._outboxes):
            try:
                actor, result = self._outboxes[len(unrolls)].get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self._raise_any_error()  # The actor whose turn it is may never come.
                if give_up():
                    return []
                continue
            if isinstance(result, BaseException):
                raise result
            self._in_last_round.append(actor)
            unrolls.append(result)
        return unrolls

    def least_seconds(self, unrolls: list[Unroll]) -> dict[int, float]:
        """With free pacing any actor may deliver, so unrolls come no faster than if all were as fast as the fastest."""
        if not self._free:
            return super().least_seconds(unrolls)
        self._latest_seconds[self._in_last_round[0]] = unrolls[0].seconds
        return {0: min(self._latest_seconds.values()) / len(self._actors)}

    def publish(self, snapshot: Snapshot) -> None:
        self._newest = snapshot
        for actor in self._in_last_round:
            actor.give(self._ticket(actor.rollout, snapshot))

    def call_envs(self, call: EnvCall) -> list[Any]:
        by_actor = [actor.call_envs(call) for actor in self._actors]
        while concurrent.futures.wait(by_actor, _POLL_SECONDS).not_done:
            self._raise_any_error()
        return [result for results in by_actor for result in results.result()]

    def seconds(self) -> Counter[str]:
        return sum((actor.rollout.stopwatch.seconds() for actor in self._actors), Counter())

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        return {"actor_wait": self._waiting_share.take(self.seconds())}

    def close(self) -> None:
        with self._open_envs:
            for actor in self._actors:
                actor.interrupt()

    def _begin(self) -> None:
        """Gives the actors their first tickets, unless they have had them."""
        for actor in () if self._has_begun else self._actors:
            for _ in range(self._settings.lag + 1):
                actor.give(self._ticket(actor.rollout, self._newest))
        self._has_begun = True

    def _open(self, recipe: ActorRecipe, device: Any, first_step: int, calls: Sequence[EnvCall]) -> Rollout:
        return recipe.open(self._act, device, first_step, calls)

    def _raise_any_error(self) -> None:
        for actor in self._actors:
            if actor.error:
                raise actor.error

    def _ticket(self, rollout: Rollout, snapshot: Snapshot) -> Ticket:
        return (lambda: rollout.collect(self._newest)) if self._free else rollout.prepare(snapshot)

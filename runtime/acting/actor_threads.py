"""The collector that acts in threads of the learner's process."""

import concurrent.futures
import contextlib
import queue
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.envs.source import EnvSource, env_seeds
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.act import Act, ActorState
from oribi.runtime.acting.actor import Actor, Outbox, Ticket
from oribi.runtime.acting.collector import Collector, EnvCall, Snapshot, Unroll
from oribi.runtime.acting.rollouts import Rollout, ScannedRollout, SteppedRollout
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.keys import Stream, host_stream, make_key
from oribi.runtime.monitoring.stopwatch import WaitingShare
from oribi.runtime.settings import RuntimeSettings

_POLL_SECONDS = 0.05


def env_options(settings: RuntimeSettings) -> EnvOptions:
    """What a run with these settings asks of its envs."""
    restarts = settings.max_restarts
    return EnvOptions(settings.info_keys, restart=restarts > 0, max_restarts=restarts, timeout=settings.env_timeout)


class ActorThreads(Collector):
    """An actor starts with `lag + 1` tickets, and gets one back whenever the learner has used an unroll of its own.

    With fixed pacing a ticket carries the parameters to act with, and a round is one unroll from each actor in turn,
    so nothing depends on timing. With free pacing actors use the newest parameters, and a round is whichever unroll
    comes first. With `keep_on`, observations go to that device rather than back to the host.
    """

    def __init__(
        self,
        source: EnvSource,
        model: BuiltModel,
        act: Act,
        layout: Layout,
        settings: RuntimeSettings,
        *,
        unroll_length: int,
        keep_on: Any = None,
    ) -> None:
        self._source, self._model, self._act = source, model, act
        self._layout, self._settings = layout, settings
        self._unroll_length, self._keep_on = unroll_length, keep_on
        self._free = settings.pacing == "free"
        # Not SimpleQueue, whose `get` waits for ever if a signal's handler returns after the timeout has passed.
        self._outboxes: list[Outbox] = [queue.Queue() for _ in range(1 if self._free else len(layout.actor_envs))]
        self._actors: list[Actor] = []
        self._in_last_round: list[Actor] = []
        self._open_envs = contextlib.ExitStack()
        self._waiting_share = WaitingShare()

    def start(self, snapshot: Snapshot, first_step: int, calls: Sequence[EnvCall] = ()) -> None:
        self._newest, self._first_calls = snapshot, calls
        for number in range(len(self._layout.actor_envs)):
            self._actors.append(self._make_actor(number, first_step))
        for actor in self._actors:
            for _ in range(self._settings.lag + 1):
                actor.give(self._ticket(snapshot))
            actor.start()

    def collect(self, give_up: Callable[[], bool]) -> list[Unroll]:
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

    def publish(self, snapshot: Snapshot) -> None:
        self._newest = snapshot
        for actor in self._in_last_round:
            actor.give(self._ticket(snapshot))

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
            for actor in self._actors:
                actor.join()

    def _raise_any_error(self) -> None:
        for actor in self._actors:
            if actor.error:
                raise actor.error

    def _ticket(self, snapshot: Snapshot) -> Ticket:
        return (lambda: self._newest) if self._free else (lambda: snapshot)

    def _make_actor(self, number: int, first_step: int) -> Actor:
        layout, settings, rank = self._layout, self._settings, self._layout.hosts.rank
        on_this_host = layout.actor_envs[number]
        in_the_run = on_this_host + rank * layout.num_envs
        env_stream = host_stream(settings.seed, Stream.ENVS, rank, first_step)
        envs = self._open(number, env_seeds(range(in_the_run[0], in_the_run[-1] + 1), *env_stream))
        key = make_key(*host_stream(settings.seed, Stream.ACTORS, rank, first_step), number)
        state = ActorState(self._model.blank_memory(envs.num_envs), key)
        rollout = self._make_rollout(envs, layout.placement.actors[number], state)
        env_position = (in_the_run / max(1, settings.num_envs - 1)).astype(np.float32)
        return Actor(rollout, on_this_host, env_position, self._outboxes[0 if self._free else number], settings.jit)

    def _open(self, number: int, seeds: dict[int, int]) -> BatchedEnv:
        """Workers are dealt out to the actors in turn. If there are any, each actor gets at least one."""
        workers = self._layout.workers
        dealt = len(range(number, workers, len(self._layout.actor_envs)))
        envs = self._source.open(seeds, max(dealt, 1) if workers else 0, env_options(self._settings))
        self._open_envs.callback(envs.close)
        if envs.num_envs != len(seeds):
            raise OribiError(
                f"{self._source.name} gave {envs.num_envs} envs or players where {len(seeds)} are needed. "
                "Every object that it makes must hold the same number."
            )
        envs.conform_to(self._model.spec)
        for call in self._first_calls:
            envs.call(call.name, *call.args, **call.kwargs)
        return envs

    def _make_rollout(self, envs: BatchedEnv, device: Any, state: ActorState) -> Rollout:
        traced = envs.traced() if self._layout.placement.on_cpu and self._settings.jit else None
        if traced:
            return ScannedRollout(envs, device, self._act, state, self._unroll_length, traced)
        return SteppedRollout(envs, device, self._act, state, self._unroll_length, self._keep_on)

"""All that it takes to make one actor, in this process or in another.

One actor thread.

The collector that acts in threads of the learner's process.
"""

import concurrent.futures
import contextlib
import dataclasses
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from oribi.envs.batched import BatchedEnv, EnvOptions, EnvSource, OpenEnvs, env_seeds
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.act import Act, ActorState, Collector, EnvCall, Snapshot, Unroll
from oribi.runtime.component import Stream, host_stream, make_key
from oribi.runtime.devices import Layout
from oribi.runtime.hosts import Hosts
from oribi.runtime.metrics import WaitingShare
from oribi.runtime.rollouts import Assignment, AsyncRollout, DeviceRollout, Rollout, ScannedRollout, SteppedRollout
from oribi.runtime.settings import RuntimeSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorRecipe:
    """It holds no device and nothing that is open, so it can be pickled."""

    source: EnvSource
    model: BuiltModel
    settings: RuntimeSettings
    unroll_length: int
    rank: int
    number: int  # among this host's actors
    envs: np.ndarray  # numbered within this host
    first_env: int  # the number of this host's first env in the run
    workers: int
    on_host: bool = True  # as `Placement.acts_on_host`
    block_size: int | None = None  # as in `DeviceRollout`
    steps_asynchronously: bool = False  # as in `Layout`
    from_any_thread: bool = True  # as in `EnvOptions`

    def open(self, act: Act, device: Any, first_step: int, calls: Sequence[EnvCall] = ()) -> Rollout:
        """Makes the envs and those calls of them. The caller closes the rollout's `envs`."""
        settings, in_the_run = self.settings, self.envs + self.first_env
        env_stream = host_stream(settings.seed, Stream.ENVS, self.rank, first_step)
        seeds = env_seeds(range(in_the_run[0], in_the_run[-1] + 1), *env_stream)
        key = make_key(*host_stream(settings.seed, Stream.ACTORS, self.rank, first_step), self.number)
        state = ActorState(self.model.initial_memory(len(seeds)), key)
        positions = env_positions(in_the_run, settings)
        assignment = Assignment(self.envs, positions, self.unroll_length, device, settings.info_keys)
        with contextlib.ExitStack() as on_failure:
            if self.steps_asynchronously:
                apart = self.source.open_async(seeds, self.workers, at_once=len(seeds) // 4)
                self._prepare(apart, calls, on_failure)
                rollout: Rollout = AsyncRollout(apart, assignment, act, state, self.block_size)
            else:
                options = dataclasses.replace(env_options(settings), from_any_thread=self.from_any_thread)
                envs = self.source.open(seeds, self.workers, options)
                self._prepare(envs, calls, on_failure)
                rollout = self._choose_rollout(envs, assignment, act, state)
            on_failure.pop_all()
        return rollout

    def _prepare(self, envs: OpenEnvs, calls: Sequence[EnvCall], on_failure: contextlib.ExitStack) -> None:
        on_failure.callback(envs.close)
        if envs.num_envs != len(self.envs):
            raise OribiError(
                f"{self.source.name} gave {envs.num_envs} envs or players where {len(self.envs)} are needed. "
                "Every object that it makes must hold the same number."
            )
        envs.conform_to(self.model.spec)
        for call in calls:
            envs.call(call.name, *call.args, **call.kwargs)

    def _choose_rollout(self, envs: BatchedEnv, assignment: Assignment, act: Act, state: ActorState) -> Rollout:
        if not self.on_host:
            return DeviceRollout(envs, assignment, act, state, self.block_size)
        if self.settings.jit and (traced := envs.traced()):
            return ScannedRollout(envs, assignment, act, state, traced)
        return SteppedRollout(envs, assignment, act, state)


def plan_actors(
    source: EnvSource,
    model: BuiltModel,
    layout: Layout,
    settings: RuntimeSettings,
    unroll_length: int,
    block_size: int | None = None,
) -> list[ActorRecipe]:
    """One for each of this host's actors. Workers are dealt out in turn, and if there are any, each gets one."""
    workers, count = layout.workers, len(layout.actor_envs)
    return [
        ActorRecipe(
            source=source,
            model=model,
            settings=settings,
            unroll_length=unroll_length,
            rank=layout.hosts.rank,
            number=number,
            envs=envs,
            first_env=layout.hosts.rank * layout.num_envs,
            workers=max(len(range(number, workers, count)), 1) if workers else 0,
            on_host=layout.placement.acts_on_host,
            block_size=block_size,
            steps_asynchronously=layout.steps_asynchronously,
        )
        for number, envs in enumerate(layout.actor_envs)
    ]


def env_positions(envs: np.ndarray, settings: RuntimeSettings) -> np.ndarray:
    """`Context.env_position` for the envs with those numbers in the run."""
    return (envs / max(1, settings.num_envs - 1)).astype(np.float32)


def env_options(settings: RuntimeSettings) -> EnvOptions:
    """What a run with these settings asks of its envs."""
    restarts = settings.max_restarts
    return EnvOptions(settings.info_keys, restart=restarts > 0, max_restarts=restarts, timeout=settings.env_timeout)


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

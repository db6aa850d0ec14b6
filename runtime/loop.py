"""The stateful parts of a run on one host, and the seam through which it is trained.

Reports, and the seam through which progress bars, logs, checkpoints and evaluation hear them.

The start of each round: every host receives its unrolls, and all agree on what to do with them.

The training loop of a run with actors. Every host runs it, a round at a time and in step with the others.

Choosing the components of a run with actors, and checking all that can be checked before any env steps.
"""

import abc
import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax

from oribi.agents import Agent
from oribi.envs.batched import EnvSource
from oribi.errors import OribiError, RunFailed
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.act import Act, Collector, EnvCall, Unroll, compile_act, trace_act
from oribi.runtime.actors import ActorThreads, plan_actors
from oribi.runtime.batches import BatchSource, QueueSource
from oribi.runtime.checks import check_agent, check_memory, count_bytes
from oribi.runtime.component import Component, Stream, host_stream
from oribi.runtime.devices import Layout
from oribi.runtime.episodes import EnvMonitor, EpisodeTracker
from oribi.runtime.fleet.fleet import Fleet
from oribi.runtime.hosts import Hosts
from oribi.runtime.hyperparameters import Scheduler, agent_at, check_same_changes, trace_with_settings
from oribi.runtime.learner import BaseLearner, Learner
from oribi.runtime.machine import find_platform
from oribi.runtime.metrics import Hyperparameters, Progress, is_reserved
from oribi.runtime.replay.buffer import ReplaySizes
from oribi.runtime.replay.source import MixedSource, ReplaySource
from oribi.runtime.settings import RuntimeSettings
from oribi.types import Trajectory


class StopRequested(Exception):
    """A signal reached one of the hosts, and all have stopped at the same step."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@dataclasses.dataclass(frozen=True)
class Components(abc.ABC):
    """Every run has these. Each kind of loop is a subclass, which adds its own."""

    progress: Progress
    episodes: EpisodeTracker
    env_monitor: EnvMonitor
    learner: BaseLearner
    scheduler: Scheduler

    most_steps_between_reports: ClassVar[int] = 10_000  # by default, in all but the longest runs

    def __iter__(self) -> Iterator[Component]:
        return iter(vars(self).values())

    @property
    @abc.abstractmethod
    def batch_length(self) -> int:
        """The transitions in each unroll of a batch."""

    @abc.abstractmethod
    def start(
        self, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = (), awaited_calls: Collection[str] = ()
    ) -> None:
        """Makes the envs, and those calls of them. The learner must have its state by now.

        Training is refused until the user has called the methods in `awaited_calls`.
        """

    @abc.abstractmethod
    def train_until_report(self, hosts: Hosts, reporter: "Reporter", signal: Callable[[], int]) -> "Report":
        """Trains until a report is due. `signal` returns the number of any signal that asks for a stop."""

    @abc.abstractmethod
    def call_envs(self, call: EnvCall) -> list[Any]:
        """Each env's result."""

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """A block that counts as time in training."""
        self.learner.stopwatch.skip()
        self.progress.start()
        try:
            yield
        finally:
            self.progress.pause()
            self.learner.stopwatch.lap("other")

    def seconds(self) -> dict[str, Counter[str]]:
        """Time so far by activity, for each role that has threads of its own."""
        return {"learner": self.learner.stopwatch.seconds()}

    @abc.abstractmethod
    def close(self) -> None:
        """Stops all threads and closes the envs, however far `start` got."""


Report = dict[str, Any]


class Listener:
    """By default it needs nothing and does nothing. All its methods are called between rounds, in the loop's thread."""

    every: int | None = None  # It needs a report whenever the steps pass a multiple of this, the same on every host.

    def wants_report(self) -> bool:
        """Whether it needs a report after the next round. If so on one host, all make one."""
        return False

    def on_round(self, steps: int) -> None:
        """Hears the count of steps after every round."""

    def on_report(self, report: Report, hosts: Hosts) -> None:
        """Hears a report, at the same time as on all of `hosts`. What it adds to it, later listeners hear too."""

    def on_addition(self, report: Report, added: dict[str, float]) -> None:
        """Hears that the user has added to the last report. `report` has it all."""

    def on_save(self, last_report: Report) -> None:
        """Hears that the user wants the run saved now."""

    def on_stop(self, last_report: Report, alone: bool) -> None:
        """Hears that training has ended, for whatever reason, with its state whole. If `alone`, a host was lost."""

    def close(self) -> None:
        """Lets go of its files and threads. Unlike `on_stop`, this is always called."""


class Reporter:
    """Makes a report every `report_every` steps, at the end, and whenever a listener needs one."""

    def __init__(
        self, components: Components, hosts: Hosts, listeners: list[Listener], report_every: int, earlier: list[Report]
    ) -> None:
        self.reports = list(earlier)
        self._components, self._hosts, self._listeners = components, hosts, listeners
        self._periods = [report_every, *(listener.every for listener in listeners if listener.every)]
        self._has_reported = False  # in this start of the run
        self._added_names: set[str] = set()
        self._for_the_next: dict[str, float] = {}

    def wants_report(self) -> bool:
        """Whether a listener on this host needs a report after the next round."""
        return any(listener.wants_report() for listener in self._listeners)

    def steps_until_due(self) -> int:
        """The steps to the next multiple of a period, or to the run's end."""
        progress = self._components.progress
        return min(progress.total_steps - progress.steps, *(every - progress.steps % every for every in self._periods))

    def after_round(self, report_wanted: bool) -> Report | None:
        """Tells the listeners of the round, and returns a report if one was due. All hosts call this together."""
        progress = self._components.progress
        for listener in self._listeners:
            listener.on_round(progress.steps)
        due = report_wanted or progress.finished or any(map(progress.passed_multiple_of, self._periods))
        return self.report() if due else None

    def report(self) -> Report | None:
        """Makes a report, unless no step was taken since the last. All hosts call this together."""
        return self._report(self._hosts)

    def add(self, values: dict[str, float]) -> None:
        """Adds the user's own values to the report of the present step, or to the next if none was made of it."""
        for name in values:
            if is_reserved(name) or (self._has_reported and name in self.reports[-1] and name not in self._added_names):
                raise OribiError(f"Reports already have a metric {name!r}. Log yours under another name.")
        self._added_names |= set(values)
        if not self._has_reported:
            self._for_the_next |= values
            return
        self.reports[-1] |= values
        for listener in self._listeners:
            listener.on_addition(self.reports[-1], values)

    def save(self) -> None:
        """Has the listeners save the run, and waits for them."""
        for listener in self._listeners:
            listener.on_save(self.reports[-1] if self.reports else {})

    def stop(self, alone: bool) -> None:
        """Reports what this host alone knows of any last steps, and tells the listeners that training has ended.

        After a host is lost, nothing is evaluated.
        """
        if alone:
            for component in self._components:
                component.abandon()
            self._listeners = [listener for listener in self._listeners if not listener.every]  # It needs the devices.
        with contextlib.suppress(RunFailed):  # A log that cannot be written must not cost the checkpoint.
            self._report(Hosts())
        for listener in self._listeners:
            listener.on_stop(self.reports[-1] if self.reports else {}, alone)

    def _report(self, hosts: Hosts) -> Report | None:
        if not self._components.progress.has_news:
            return None
        report: Report = {}
        for component in self._components:
            report |= {name: value for name, value in component.take_metrics(hosts).items() if math.isfinite(value)}
        report |= self._for_the_next
        self._has_reported, self._for_the_next = True, {}
        self.reports.append(report)
        for listener in self._listeners:
            listener.on_report(report, hosts)
        return report


class Round(NamedTuple):
    """All but the unrolls is the same on every host."""

    unrolls: list[Unroll]
    steps: int  # valid transitions on all hosts
    ready: bool  # whether every host has enough to learn from
    report_wanted: bool
    signal: int  # 0 unless a host was told to stop
    failure: Exception | None = None  # of any host


def receive_round(components: "ActorLoop", hosts: Hosts, signal: Callable[[], int], report_wanted: bool) -> Round:
    """If any host has failed, every host hears of it here, while the learner's state is whole."""
    components.learner.stopwatch.lap("other")
    unrolls: list[Unroll] = []
    failure = None
    try:
        unrolls = components.collector.collect(give_up=lambda: bool(signal()))
        for unroll in unrolls:
            components.env_monitor.add(unroll.events)
            if unroll.begins_anew:
                components.episodes.cut(unroll.envs)
    except Exception as error:
        failure = error
    counts = [int(unroll.trajectory.valid.sum()) for unroll in unrolls]
    ready = components.batch_source.ready
    wishes = {"report": report_wanted, "signal": signal(), "changes": components.scheduler.checksum}
    by_host = hosts.gather(steps=sum(counts), ready=ready, failed=bool(failure), **wishes)
    components.learner.stopwatch.lap("wait")
    if by_host["failed"].any():
        failure = failure or RunFailed(f"The host of rank {by_host['failed'].argmax()} failed. Its output says why.")
    check_same_changes(by_host["changes"])

    # The run ends on its last step exactly. Hosts of lower rank get their steps in first.
    steps_left = components.progress.total_steps - components.progress.steps - int(by_host["steps"][: hosts.rank].sum())
    for index, (unroll, count) in enumerate(zip(unrolls, counts, strict=True)):
        if count > steps_left:
            unrolls[index] = unroll._replace(trajectory=trajectories.keep_first_steps(unroll.trajectory, steps_left))
        steps_left -= count
    return Round(
        unrolls,
        steps=int(by_host["steps"].sum()),
        ready=bool(by_host["ready"].all()),
        report_wanted=bool(by_host["report"].any()),
        signal=int(by_host["signal"].max()),
        failure=failure,
    )


@dataclasses.dataclass(frozen=True)
class ActorLoop(Components):
    """A collector feeds a source of batches, which feeds the learner."""

    learner: Learner
    batch_source: BatchSource
    collector: Collector

    def train_until_report(self, hosts: Hosts, reporter: Reporter, signal: Callable[[], int]) -> Report:
        if awaited := ", ".join(sorted(self.collector.awaited_calls)):
            raise OribiError(
                f"The run called its envs' {awaited} in a way that cannot be repeated from what is stored. Resume it "
                "with an oribi.Trainer, and repeat that call_envs before you iterate. If the call is not needed, "
                "delete its lines from changes.jsonl."
            )
        with self.timed():
            return self._train(hosts, reporter, signal)

    def _train(self, hosts: Hosts, reporter: Reporter, signal: Callable[[], int]) -> Report:
        collector, source, learner = self.collector, self.batch_source, self.learner
        progress, scheduler = self.progress, self.scheduler
        while True:
            this_round = receive_round(self, hosts, signal, reporter.wants_report())
            if this_round.failure or this_round.signal:
                reporter.report()  # All hosts make it together, so that the checkpoint has all their counts.
                raise this_round.failure or StopRequested(this_round.signal)

            hparams = scheduler.hparams
            source.steer(scheduler.agent)
            for unroll in this_round.unrolls:
                learner.observe(unroll)
                for batch in source.batches(unroll, this_round.ready):
                    source.set_priorities(learner.learn(batch, hparams))
            progress.advance(this_round.steps, collector.least_seconds(this_round.unrolls))
            for batch in source.leftovers(run_ends=progress.finished):
                learner.learn(batch, hparams)

            if not progress.finished:
                collector.publish(learner.snapshot(scheduler.hparams))
            for unroll in this_round.unrolls:
                self.episodes.add(unroll.envs, unroll.trajectory, progress.steps)
                self.env_monitor.read_info(unroll.envs, unroll.trajectory, unroll.events, unroll.begins_anew)
            learner.end_round(last=progress.finished)
            if report := reporter.after_round(this_round.report_wanted):
                return report

    @property
    def batch_length(self) -> int:
        return self.batch_source.batch_length

    def start(
        self, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = (), awaited_calls: Collection[str] = ()
    ) -> None:
        self.batch_source.start(host_stream(seed, Stream.REPLAY, hosts.rank, self.progress.steps))
        self.collector.awaited_calls = frozenset(awaited_calls)
        snapshot = self.learner.snapshot(self.scheduler.hparams)
        # The learner compiles while the actors do, except on several GPUs. There, a CUDA call that synchronises while
        # a collective starts can hang the process.
        devices = hosts.count * len(jax.tree.leaves(snapshot.params)[0].sharding.device_set)
        in_turn = find_platform().accelerated and devices > 1
        if in_turn:
            self.learner.warm_up()
        self.collector.start(snapshot, self.progress.steps, calls)
        if not in_turn:
            self.learner.warm_up()

    def call_envs(self, call: EnvCall) -> list[Any]:
        results = self.collector.call_envs(call)
        self.collector.awaited_calls -= {call.name}
        return results

    def seconds(self) -> dict[str, Counter[str]]:
        return {"actor": self.collector.seconds()} | super().seconds()

    def close(self) -> None:
        self.batch_source.close()
        self.collector.close()


def assemble(
    agent: Agent, model: BuiltModel, source: EnvSource, layout: Layout, settings: RuntimeSettings
) -> tuple[ActorLoop, dict[str, int]]:
    """Traces the agent. Returns the components, none of them started, and the bytes that they will need.

    Memory is checked whenever more is known of it, because each step of tracing makes larger blank arrays.
    """
    first = agent_at(agent, 0)
    check_agent(first, layout)
    one_step = count_bytes(model.spec.dummy_step(1))
    check_memory({"learner state": count_bytes(model.param_shapes), "unrolls and batches": one_step * layout.num_envs})
    act = compile_act(first, model)
    trace = functools.partial(_trace, first, model, act, layout, settings)
    floats, (batch_source, learner, memory_use) = trace_with_settings(first, model, trace)
    recipes = plan_actors(source, model, layout, settings, batch_source.unroll_length)
    kept_in = batch_source.block_size if batch_source.fresh else None
    recipes = [dataclasses.replace(recipe, block_size=kept_in) for recipe in recipes]
    progress = Progress(settings.steps)
    components = ActorLoop(
        progress,
        EpisodeTracker(layout.num_envs, model.spec.tasks),
        EnvMonitor(settings.info_keys, settings.max_restarts),
        learner,
        Scheduler(agent, floats, progress),
        batch_source,
        Fleet(first, recipes, act, settings, layout.hosts)
        if settings.remote_actors
        else ActorThreads(recipes, layout.placement.actors, act, settings),
    )
    return components, memory_use


def _trace(
    agent: Agent, model: BuiltModel, act: Act, layout: Layout, settings: RuntimeSettings, hparams: Hyperparameters
) -> tuple[BatchSource, Learner, dict[str, int]]:
    dummy = trace_act(act, model, len(layout.actor_envs[0]), hparams)
    batch_source = _choose_batch_source(agent, model, dummy, layout, settings, hparams)
    memory_use = {"unrolls and batches": _bytes_in_flight(dummy, batch_source, layout, settings.lag)}
    memory_use |= batch_source.memory_use
    check_memory(memory_use)
    dummy_batch = trajectories.broadcast(
        dummy, batch_source.batch_length, layout.batch_size * batch_source.batches_at_once
    )
    if batch_source.block_size:
        dummy_batch = trajectories.in_blocks(dummy_batch, batch_source.block_size)
    learner = Learner(agent, model, layout, dummy_batch, hparams, fresh_batches=batch_source.fresh, jit=settings.jit)
    memory_use = {"learner state": count_bytes(learner.state_shapes)} | memory_use
    check_memory(memory_use)
    return batch_source, learner, memory_use


def _choose_batch_source(
    agent: Agent,
    model: BuiltModel,
    dummy: Trajectory,
    layout: Layout,
    settings: RuntimeSettings,
    hparams: Hyperparameters,
) -> BatchSource:
    replay = agent.replay()
    if replay is None:
        return QueueSource(agent, layout)
    sizes = ReplaySizes(replay, agent.unroll_length, model.spec, dummy, layout.num_envs, layout.hosts.count)
    kind = ReplaySource if replay.fraction is None else MixedSource
    return kind(agent, sizes, layout, settings.steps, hparams)


def _bytes_in_flight(dummy: Trajectory, batch_source: BatchSource, layout: Layout, lag: int) -> int:
    per_step = count_bytes(dummy) - count_bytes(dummy.steps) // 2  # The blank unroll has two steps.
    in_unrolls = (lag + 2) * layout.num_envs * (batch_source.unroll_length + 1)
    in_batches = 2 * layout.batch_size * batch_source.batches_at_once * (batch_source.batch_length + 1)
    return per_step * (in_unrolls + in_batches)

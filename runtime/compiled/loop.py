"""The host's view of a learner that lives in a compiled loop.

One run in a compiled loop, as the host sees it: what it starts from, what it hears, and what it saves.

The host's side of a compiled loop. It hears reports and nothing else.

Choosing the parts of a compiled loop, and checking all that can be checked before it runs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from oribi.agents import Agent
from oribi.envs.batched import EnvSource, env_seeds
from oribi.envs.jax.stepping import env_keys
from oribi.errors import OribiError, RunFailed
from oribi.networks.built_model import BuiltModel
from oribi.runtime import checks
from oribi.runtime.act import EnvCall, compile_act, trace_act
from oribi.runtime.actors import env_positions
from oribi.runtime.compiled.batches import JittableQueue, JittableSource, Shards
from oribi.runtime.compiled.program import Group, Program, lay_out_shards
from oribi.runtime.compiled.replay import JittableMixed, JittableReplay
from oribi.runtime.compiled.rounds import (
    Account,
    Acting,
    Learning,
    Log,
    Orders,
    Playing,
    Rounds,
    RunState,
    Updating,
    Version,
    dummy_share,
    make_orders,
    room_for,
)
from oribi.runtime.component import ENV_STATES, REPLAY, Component, State, StoredState, Stream, host_stream
from oribi.runtime.devices import Layout
from oribi.runtime.episodes import EnvMonitor, EpisodeTracker, FinishedEpisodes
from oribi.runtime.gradient import InitialState, LearnerState, choose_chunking, compile_initial_state
from oribi.runtime.hosts import Hosts
from oribi.runtime.hyperparameters import FloatSettings, FloatUse, Scheduler, agent_at, trace_with_settings
from oribi.runtime.learner import MOST_SKIPPED_IN_A_ROW, BaseLearner
from oribi.runtime.loop import Components, Report, Reporter, StopRequested
from oribi.runtime.metrics import Hyperparameters, Progress
from oribi.runtime.replay.buffer import ReplaySizes
from oribi.runtime.settings import RuntimeSettings
from oribi.types import Trajectory, Tree


class CompiledLearner(BaseLearner):
    """It holds the state only until training starts. From then on, `fetch` gives it."""

    fetch: Callable[[], Learning | None]

    def __init__(self, agent: Agent, initial_state: InitialState) -> None:
        super().__init__(agent, initial_state)
        self._first: LearnerState = self.state_shapes

    def first_learning(self) -> Learning:
        """The state as the loop takes it over."""
        state = self._first
        return Learning(state, (state.params, state.agent), np.uint32(self.updates % 2**32).view(np.int32), np.int32(0))

    def hear(self, accounts: Account) -> None:
        """Takes those of the rounds of one call."""
        sums = accounts.metrics.values.sum(0, dtype=np.float64)
        self._means.add_sums(dict(zip(accounts.metrics.names, sums.tolist(), strict=True)))
        self.updates += int(accounts.updates.sum())
        self._health.skipped += int(accounts.skipped.sum())
        self._health.skipped_in_a_row = int(accounts.skipped_in_a_row[-1])
        self._lags += accounts.lag.tolist()

    def check_health(self) -> None:
        """Raises if the run has diverged."""
        self._health.check()

    def params(self) -> Tree:
        return jax.device_put(super().params())

    def abandon_round(self) -> None:
        """A call that does not finish has changed nothing."""

    def _adopt(self, state: LearnerState) -> None:
        self._first = jax.device_get(state)

    def _worth_keeping(self) -> LearnerState:
        if (learning := self.fetch()) is None:
            return self._first
        params, agent = learning.healthy
        return learning.state._replace(params=params, agent=agent) if self._health.in_doubt else learning.state


@dataclasses.dataclass(frozen=True)
class Shared:
    """What all runs of a group have in common."""

    env_name: str
    rounds: Rounds
    shards: Shards
    hosts: Hosts
    start_envs: Callable[..., Playing]  # `Acting.start`, compiled


@dataclasses.dataclass(eq=False)
class Member(Component):
    """It saves all that the learner does not, so a run goes on from a checkpoint as if it had never stopped."""

    shared: Shared
    settings: RuntimeSettings
    progress: Progress
    episodes: EpisodeTracker
    env_monitor: EnvMonitor
    learner: CompiledLearner
    scheduler: Scheduler
    group: Group = dataclasses.field(init=False)
    stopped: bool = False  # A run that is stopped idles while the rest of its group goes on.
    _restored: dict[str, Tree] = dataclasses.field(default_factory=dict)
    _rounds_stored: int = 0
    _fault: str | None = None
    _skipped_in_a_row: int = 0

    def join(self, group: Group) -> None:
        """Becomes one of its members."""
        self.group = group
        group.members.append(self)
        self.learner.fetch = lambda: group.part_of(self, "learning") if group.started else None

    def first_state(self, start_envs: Callable[..., Playing] | None = None) -> RunState:
        """That of a new run, apart from whatever a checkpoint has given. `start_envs` replaces the usual one."""
        settings, rank, step = self.settings, self.shared.hosts.rank, self.progress.steps
        in_the_run = self.shared.shards.envs + rank * self.shared.shards.num_envs
        keys = [
            env_keys(env_seeds(in_the_run.tolist(), *host_stream(settings.seed, stream, 0, step)))  # on any host
            for stream in (Stream.ENVS, Stream.ACTORS)
        ]
        playing = (start_envs or self.shared.start_envs)(*keys, env_positions(in_the_run, settings))
        batching = self.shared.rounds.source.initial_state(host_stream(settings.seed, Stream.REPLAY, rank, step))
        learning = self.learner.first_learning()
        older = (Version(learning.state.params, self.scheduler.hparams, learning.updates),) * settings.lag
        return RunState(learning, older, playing, batching)._replace(**self._restored)

    def orders(self, points: int) -> Orders:
        """For the next call, with schedules of so many points."""
        min_size = self.shared.rounds.source.min_size(self.progress.total_steps)
        return make_orders(self.progress, self.scheduler.schedules, points, min_size, self.stopped)

    def hear(self, log: Log, rounds: int) -> None:
        """Takes this host's share of the log of a call."""
        if self.stopped or self.progress.finished:
            return
        steps, envs = log.steps[:rounds], self.shared.shards.envs
        self._rounds_stored += rounds
        self._skipped_in_a_row = int(log.accounts.skipped_in_a_row[rounds - 1])
        # In a group, a run idles in the rounds after its last step.
        rounds = min(rounds, 1 + int((steps.astype(np.int64) < self.progress.total_steps - self.progress.steps).sum()))
        self.learner.hear(jax.tree.map(lambda x: x[:rounds], log.accounts))
        in_round, times, rows = np.nonzero(log.games[:, :rounds, :, 1].transpose(1, 2, 0))
        scores, lengths = log.games[rows, in_round, times].T.astype(np.float64)
        run_steps = self.progress.steps + steps[in_round].astype(np.int64)
        self.episodes.record(FinishedEpisodes(run_steps, envs[rows], np.zeros_like(rows), scores, lengths))
        self.progress.advance(int(steps[-1]))
        self.env_monitor.add_info_sums(log.info_sums.sum(0, dtype=np.float64))
        self._note_any_fault(log.fault)

    def failure(self) -> RunFailed | None:
        """The reason why the run cannot go on, if there is one. All hosts call this together."""
        failed = self.shared.hosts.gather(failed=bool(self._fault))["failed"]
        if failed.any():
            return RunFailed(self._fault or f"The host of rank {failed.argmax()} failed. Its output says why.")
        try:
            self.learner.check_health()
        except RunFailed as error:
            return error
        return None

    def check(self) -> None:
        """Raises if the run cannot go on. All hosts call this together."""
        if failure := self.failure():
            raise failure

    def get_state(self) -> State:
        """Envs are not saved after a fault, divergence or the run's end, when they took steps that were not counted."""
        if not self.group.started:
            return State()
        by_kind = self._parts_by_kind()
        if self._skipped_in_a_row:  # The checkpoint then has the last healthy weights, and not the present ones.
            by_kind[ENV_STATES] += ("learning",)
        fetch = {kind: functools.partial(self._named, *parts) for kind, parts in by_kind.items()}
        has_ended = self._fault or self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW or self.progress.finished
        return State(env_states=None if has_ended else fetch[ENV_STATES], replay=fetch.get(REPLAY))

    def set_state(self, stored: StoredState) -> None:
        dummy = jax.tree.map(lambda x: np.array(x, order="C"), self.first_state())
        for kind, parts in self._parts_by_kind().items():
            arrays = _by_name({part: getattr(dummy, part) for part in parts}, step=0, rounds=0)
            settings = {name: arrays.pop(name) for name in list(arrays) if ".clock.settings." in name}
            if not stored.read_host_arrays(kind, into=arrays):
                continue
            for name, value in settings.items():  # One that is newer than the run keeps its present value.
                stored.read_host_arrays(kind, into={name: value})
            self._restored |= {part: getattr(dummy, part) for part in parts}
            if kind == REPLAY:
                self._rounds_stored = int(arrays["batching.rounds"])
        learning = _by_name({"learning": dummy.learning}, step=0, rounds=0)
        del learning["learning.step"], learning["learning.rounds"]
        if "playing" in self._restored and stored.read_host_arrays(ENV_STATES, into=learning):
            self._restored["learning"] = dummy.learning

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        held = self.shared.rounds.source.steps_held(self._rounds_stored)
        return {} if held is None else {"replay_size": held * self.shared.hosts.count}

    def _parts_by_kind(self) -> dict[str, tuple[str, ...]]:
        """The parts of `RunState` in each kind of host file."""
        if self.shared.rounds.source.fresh:
            return {ENV_STATES: ("older", "playing", "batching")}
        return {ENV_STATES: ("older", "playing"), REPLAY: ("batching",)}

    def _named(self, *parts: str) -> dict[str, np.ndarray]:
        trees = {part: self.group.part_of(self, part) for part in parts}
        return _by_name(trees, self.progress.steps, self._rounds_stored)

    def _note_any_fault(self, faults: np.ndarray) -> None:
        if len(rows := np.flatnonzero(faults[:, 0])):
            row = rows[faults[rows, 1].argmin()]
            env = self.shared.shards.envs[row] + self.shared.hosts.rank * self.shared.shards.num_envs
            cause = self.shared.rounds.acting.describe_fault(faults[row, 0])
            self._fault = f"{self.shared.env_name} (env {env}, step {faults[row, 1]}): {cause}"


def _by_name(parts: dict[str, Tree], step: int, rounds: int) -> dict[str, np.ndarray]:
    """The arrays themselves by the names that stored runs use, with when they were taken."""
    named: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(parts, is_leaf=lambda node: isinstance(node, FloatSettings)):
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace(".hparams.", ".clock.")
        if isinstance(leaf, FloatSettings):  # Each goes by its own name, because a release may add one.
            named |= {f"{name}.{setting}": leaf.values[index, ...] for index, setting in enumerate(leaf.names)}
        elif not name.endswith(".envs.info_sums"):  # These are zeros, and `info_keys` may change on resuming.
            named[name] = leaf
    first = next(iter(parts))
    return named | {f"{first}.step": np.array(step, np.int64), f"{first}.rounds": np.array(rounds, np.int64)}


@dataclasses.dataclass(frozen=True)
class CompiledLoop(Components):
    """A run whose envs, replay and learner all live in one compiled program."""

    member: Member

    most_steps_between_reports = 1_000_000

    @property
    def batch_length(self) -> int:
        return self.member.shared.rounds.source.batch_length

    def start(
        self, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = (), awaited_calls: Collection[str] = ()
    ) -> None:
        """Its group starts with the first call."""

    def train_until_report(self, hosts: Hosts, reporter: Reporter, signal: Callable[[], int]) -> Report:
        self.member.group.warm_up()
        with self.timed():
            while True:
                self.learner.stopwatch.lap("other")
                stop, wanted = self.member.group.advance(reporter.steps_until_due(), signal, reporter.wants_report())
                self.learner.stopwatch.lap("compiled")
                failure = self.member.failure()
                if failure or stop:
                    reporter.report()  # All hosts make it together, so that the checkpoint has all their counts.
                    raise failure or StopRequested(stop)
                if report := reporter.after_round(wanted):
                    return report

    def call_envs(self, call: EnvCall) -> list[Any]:
        raise OribiError(f"JAX envs are pure functions, and have no methods to call, such as {call.name}.")

    def close(self) -> None:
        self.member.stopped = True


_STEPS_PER_CALL = 2**17  # of each run, at most. The log of a call has room for so many.

Runs = Sequence[tuple[Agent, RuntimeSettings]]


def assemble_compiled(
    runs: Runs, model: BuiltModel, source: EnvSource, hosts: Hosts
) -> tuple[Layout, list[CompiledLoop], dict[str, int]]:
    """Traces the loop for runs that have the same `program_key`, and starts nothing.

    Returns their layout, the components of each, and the bytes that they will need.
    """
    first, settings = agent_at(runs[0][0], 0), runs[0][1]
    layout, shards = lay_out_shards(settings, first, source, model, hosts, len(runs))
    checks.check_agent(first, layout)
    trace = functools.partial(_trace, runs, model, source, layout, shards)
    floats, (members, memory_use) = trace_with_settings(first, model, trace)
    loops = []
    for member, (agent, _) in zip(members, runs, strict=True):
        member.scheduler = Scheduler(agent, floats, member.progress)
        parts = member.progress, member.episodes, member.env_monitor, member.learner, member.scheduler
        loops.append(CompiledLoop(*parts, member))
    return layout, loops, memory_use


def _trace(
    runs: Runs, model: BuiltModel, source: EnvSource, layout: Layout, shards: Shards, hparams: Hyperparameters
) -> tuple[list[Member], dict[str, int]]:
    agent, settings = agent_at(runs[0][0], 0), runs[0][1]
    floats = FloatUse(agent, model, list(hparams.settings.names), set())  # What the step reads is not known yet.
    on_devices = _device_memory(layout, len(runs))
    rounds = _make_rounds(agent, settings, model, source, layout, shards, hparams, len(runs))
    memory_use = {"replay": len(runs) * rounds.source.replay_bytes} if rounds.source.replay_bytes else {}
    checks.check_memory(memory_use, on_devices)
    shared, members = Shared(source.name, rounds, shards, layout.hosts, jax.jit(rounds.acting.start)), []
    make_state = functools.cache(compile_initial_state)  # Seeds of one agent share it.
    for own_agent, own in runs:
        progress, monitor = Progress(own.steps), EnvMonitor(own.info_keys, own.max_restarts)
        scheduler = Scheduler(agent_at(own_agent, 0), floats, progress)
        learner = CompiledLearner(own_agent, make_state(agent_at(own_agent, 0), model))
        members.append(Member(shared, own, progress, EpisodeTracker(layout.num_envs), monitor, learner, scheduler))
    state = members[0].first_state(functools.partial(jax.eval_shape, shared.start_envs))
    memory_use |= {"learner state": len(runs) * checks.count_bytes(state[:2])}
    memory_use |= {
        "envs and unrolls": len(runs) * (checks.count_bytes(state.playing) + 2 * checks.count_bytes(rounds.dummy_batch))
    }
    checks.check_memory(memory_use, on_devices)
    program = Program(rounds, layout, len(runs))
    program.trace(state, members[0].orders(room_for([])))
    group = Group(program, layout.hosts, settings.num_envs * rounds.source.unroll_length, rounds.most_rounds)
    for member in members:
        member.join(group)
    return members, memory_use


def _device_memory(layout: Layout, runs: int) -> int | None:
    """The bytes that the runs may take together before the fullest device is full, where the devices say."""
    each, devices = layout.placement.platform.device_memory, len(layout.placement.learner)
    return each and (each * devices if runs == 1 else each * runs // math.ceil(runs / devices))


def _make_rounds(
    agent: Agent,
    settings: RuntimeSettings,
    model: BuiltModel,
    source: EnvSource,
    layout: Layout,
    shards: Shards,
    hparams: Hyperparameters,
    runs: int,
) -> Rounds:
    dummy = trace_act(compile_act(agent, model), model, layout.num_envs, hparams)
    batches = _choose_source(agent, model, dummy, layout, shards)
    devices = len(layout.placement.learner) if runs == 1 else 1
    chunking = choose_chunking(layout.placement.platform, model)
    return Rounds(
        acting=Acting(agent, model, source.stepper(settings.info_keys).conformed_to(model.spec), batches.unroll_length),
        source=batches,
        updating=Updating(agent, model, batches.fresh, batches.batches_at_once, chunking),
        setting_names=hparams.settings.names if hparams.settings else (),
        stale_gradients=agent.stale_gradients,
        dummy_batch=dummy_share(dummy, batches, layout.batch_size // devices),
        envs_in_the_run=np.concatenate([shards.envs + host * shards.num_envs for host in range(layout.hosts.count)]),
        most_rounds=max(1, _STEPS_PER_CALL // (layout.num_envs * batches.unroll_length)),
    )


def _choose_source(
    agent: Agent, model: BuiltModel, dummy: Trajectory, layout: Layout, shards: Shards
) -> JittableSource:
    replay = agent.replay()
    if replay is None:
        return JittableQueue(agent, shards, layout.batch_size, dummy)
    sizes = ReplaySizes(replay, agent.unroll_length, model.spec, dummy, layout.num_envs, layout.hosts.count)
    return (JittableReplay if replay.fraction is None else JittableMixed)(agent, shards, layout.batch_size, sizes)

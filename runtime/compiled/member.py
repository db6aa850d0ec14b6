"""One run in a compiled loop, as the host sees it: what it starts from, what it hears, and what it saves."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from oribi.envs.backends.jax.envs import env_keys
from oribi.envs.source import env_seeds
from oribi.errors import RunFailed
from oribi.runtime.acting.recipe import env_positions
from oribi.runtime.compiled.acting import Playing
from oribi.runtime.compiled.batching.lanes import Lanes
from oribi.runtime.compiled.group import Group
from oribi.runtime.compiled.learner import CompiledLearner
from oribi.runtime.compiled.orders import Orders, make_orders
from oribi.runtime.compiled.rounds import Log, Rounds, RunState, Version
from oribi.runtime.component import ENV_STATES, REPLAY, Component, State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.keys import Stream, host_stream
from oribi.runtime.learning.health import MOST_SKIPPED_IN_A_ROW
from oribi.runtime.monitoring.env_monitor import EnvMonitor
from oribi.runtime.monitoring.episodes import Episodes, Games
from oribi.runtime.monitoring.progress import Progress
from oribi.runtime.settings import RuntimeSettings
from oribi.runtime.steering import FloatSettings, Steering
from oribi.trees import Tree


@dataclasses.dataclass(frozen=True)
class Shared:
    """What all runs of a group have in common."""

    env_name: str
    rounds: Rounds
    lanes: Lanes
    hosts: Hosts
    start_envs: Callable[..., Playing]  # `Acting.start`, compiled


@dataclasses.dataclass(eq=False)
class Member(Component):
    """It saves all that the learner does not, so a run goes on from a checkpoint as if it had never stopped."""

    shared: Shared
    settings: RuntimeSettings
    progress: Progress
    episodes: Episodes
    env_monitor: EnvMonitor
    learner: CompiledLearner
    steering: Steering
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
        in_the_run = self.shared.lanes.envs + rank * self.shared.lanes.num_envs
        keys = [
            env_keys(env_seeds(in_the_run.tolist(), *host_stream(settings.seed, stream, 0, step)))  # on any host
            for stream in (Stream.ENVS, Stream.ACTORS)
        ]
        playing = (start_envs or self.shared.start_envs)(*keys, env_positions(in_the_run, settings))
        batching = self.shared.rounds.source.initial_state(host_stream(settings.seed, Stream.REPLAY, rank, step))
        learning = self.learner.first_learning()
        older = (Version(learning.state.params, self.steering.clock, learning.updates),) * settings.lag
        return RunState(learning, older, playing, batching)._replace(**self._restored)

    def orders(self, points: int) -> Orders:
        """For the next call, with schedules of so many points."""
        min_size = self.shared.rounds.source.min_size(self.progress.total_steps)
        return make_orders(self.progress, self.steering.schedules, points, min_size, self.stopped)

    def hear(self, log: Log, rounds: int) -> None:
        """Takes this host's share of the log of a call."""
        if self.stopped or self.progress.finished:
            return
        steps, envs = log.steps[:rounds], self.shared.lanes.envs
        self._rounds_stored += rounds
        self._skipped_in_a_row = int(log.accounts.skipped_in_a_row[rounds - 1])
        # In a group, a run idles in the rounds after its last step.
        rounds = min(rounds, 1 + int((steps.astype(np.int64) < self.progress.total_steps - self.progress.steps).sum()))
        self.learner.hear(jax.tree.map(lambda x: x[:rounds], log.accounts))
        in_round, times, rows = np.nonzero(log.games[:, :rounds, :, 1].transpose(1, 2, 0))
        scores, lengths = log.games[rows, in_round, times].T.astype(np.float64)
        run_steps = self.progress.steps + steps[in_round].astype(np.int64)
        self.episodes.record(Games(run_steps, envs[rows], np.zeros_like(rows), scores, lengths))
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
        blank = jax.tree.map(lambda x: np.array(x, order="C"), self.first_state())
        for kind, parts in self._parts_by_kind().items():
            arrays = _by_name({part: getattr(blank, part) for part in parts}, step=0, rounds=0)
            settings = {name: arrays.pop(name) for name in list(arrays) if ".clock.settings." in name}
            if not stored.read_host_arrays(kind, into=arrays):
                continue
            for name, value in settings.items():  # One that is newer than the run keeps its present value.
                stored.read_host_arrays(kind, into={name: value})
            self._restored |= {part: getattr(blank, part) for part in parts}
            if kind == REPLAY:
                self._rounds_stored = int(arrays["batching.rounds"])
        learning = _by_name({"learning": blank.learning}, step=0, rounds=0)
        del learning["learning.step"], learning["learning.rounds"]
        if "playing" in self._restored and stored.read_host_arrays(ENV_STATES, into=learning):
            self._restored["learning"] = blank.learning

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
            env = self.shared.lanes.envs[row] + self.shared.hosts.rank * self.shared.lanes.num_envs
            cause = self.shared.rounds.acting.describe_fault(faults[row, 0])
            self._fault = f"{self.shared.env_name} (env {env}, step {faults[row, 1]}): {cause}"


def _by_name(parts: dict[str, Tree], step: int, rounds: int) -> dict[str, np.ndarray]:
    """The arrays themselves by the names that stored runs use, with when they were taken."""
    named: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(parts, is_leaf=lambda node: isinstance(node, FloatSettings)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if isinstance(leaf, FloatSettings):  # Each goes by its own name, because a release may add one.
            named |= {f"{name}.{setting}": leaf.values[index, ...] for index, setting in enumerate(leaf.names)}
        elif not name.endswith(".envs.info_sums"):  # These are zeros, and `info_keys` may change on resuming.
            named[name] = leaf
    first = next(iter(parts))
    return named | {f"{first}.step": np.array(step, np.int64), f"{first}.rounds": np.array(rounds, np.int64)}

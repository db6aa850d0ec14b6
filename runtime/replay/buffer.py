"""Prioritised replay in host memory, and the two batch sources that draw from it.

`ReplayBuffer` stores the sequences, and draws them through a `SumTree`. `ReplaySource` makes whole batches of them, as
R2D2 and SAC need. `MixedSource` adds them to fresh unrolls, as LASER does.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from oribi.agents import Agent, Replay
from oribi.errors import OribiError
from oribi.networks import normalizer
from oribi.process import Result, SerialExecutor
from oribi.runtime import trajectories
from oribi.runtime.act import Unroll
from oribi.runtime.batches import MOST_UPDATES_AT_ONCE, BatchSource, LearnFromBatch, UnrollQueue
from oribi.runtime.component import REPLAY, State, StoredState
from oribi.runtime.devices import Layout
from oribi.runtime.hosts import Hosts
from oribi.runtime.hyperparameters import Hyperparameters
from oribi.runtime.learn import WholeBatch
from oribi.runtime.replay import rules
from oribi.runtime.replay.frames import FrameStore, PackedStacks, Stacker
from oribi.runtime.replay.rules import ReplaySizes, replayed_unrolls
from oribi.types import Trajectory, Tree

_BRANCHES = 32  # of a `SumTree`. A wide tree has few levels, and each level costs a round of NumPy calls.
_STOPPING_SECONDS = 30.0  # for replay's thread, which a lost host may block on a device


class SequenceIds(NamedTuple):
    """Sequences by their env and their number. An env never uses a number again, even when it uses the slot again."""

    envs: np.ndarray
    numbers: np.ndarray


class ReplayBuffer:
    """A ring of steps for each env, in which sequence `n` starts at the env's period `n`.

    Each step has a row. Each period has a slot, which holds the recurrent state before it and its sequence's priority.
    Stacks of frames go to `frames`, which is a new store on the host by default.
    """

    def __init__(self, sizes: ReplaySizes, frames: FrameStore | None = None) -> None:
        self._sizes, self._replay, self._period = sizes, sizes.replay, sizes.replay.period
        rows, self._num_slots = sizes.num_envs * sizes.steps_per_env, sizes.num_envs * sizes.periods_per_env
        timed = sizes.stored_steps, sizes.dummy.extras
        self._steps, self._extras = jax.tree.map(lambda x: np.zeros((rows, *x.shape[2:]), x.dtype), timed)
        self._steps.first[:] = True
        self._memory = jax.tree.map(lambda x: np.zeros((self._num_slots, *x.shape[1:]), x.dtype), sizes.dummy.memory)
        self._frames = (frames or FrameStore(sizes)) if sizes.stack else None
        self._written = np.full(sizes.num_envs, sizes.padding_periods, np.int64)  # in periods
        self._oldest = np.zeros(sizes.num_envs, np.int64)  # the number of each env's oldest live sequence
        self._tree = SumTree(self._num_slots)
        self._highest_priority = np.ones(())

    @property
    def size(self) -> int:
        """The capacity in use, in steps. That includes the padding that each env's ring starts with."""
        return int((self._written - self._oldest).sum()) * self._period

    @property
    def prioritized(self) -> bool:
        """Whether priorities have any effect on draws."""
        return self._replay.priority_exponent > 0

    def retune(self, replay: Replay) -> None:
        """Takes on new exponents. A stored priority keeps the old one until it is set again."""
        self._replay = replay

    def has_seen(self, steps: float) -> bool:
        """Whether that many steps have been added, and a sequence can be drawn."""
        added = int((self._written - self._sizes.padding_periods).sum()) * self._period
        return added >= steps and self._tree.total > 0

    def add(self, envs: np.ndarray, unroll: Trajectory) -> SequenceIds | None:
        """Stores one period of each env, and returns the sequences that it completes, which need priorities.

        The unroll's last step is left for the next one, which begins with it.
        """
        steps = jax.tree.map(lambda x: x[:-1], unroll.steps)
        if self._frames:
            steps = steps._replace(observation=self._frames.add(envs, steps.observation))
        self._drop_overwritten(envs)
        new = SequenceIds(envs, self._written[envs])
        _write((self._steps, self._extras), self._rows(new, self._period), (steps, unroll.extras))
        _write(self._memory, self._slots(new), unroll.memory)
        self._written[envs] += 1
        completed = SequenceIds(envs, self._written[envs] - self._sizes.sequence_periods)
        return completed if (completed.numbers >= 0).any() else None  # A number below 0 counts as retired.

    def draw(self, count: int, rng: np.random.Generator) -> tuple[SequenceIds, np.ndarray]:
        """Draws sequences by their priorities. Also returns their importance weights."""
        slots = self._tree.find(rules.stratified(rng.random(count)))
        envs, places = np.divmod(slots, self._sizes.periods_per_env)
        after_oldest = (places - self._oldest[envs]) % self._sizes.periods_per_env
        ids = SequenceIds(envs, self._oldest[envs] + after_oldest)
        return ids, rules.importance_weights(self._tree[slots] / self._tree.total, self._replay).astype(np.float32)

    def gather(self, ids: SequenceIds, observations: bool = True) -> Trajectory:
        """The sequences with those ids, with or without their observations."""
        rows, slots = self._rows(ids, self._sizes.sequence_steps), self._slots(ids)
        stored = self._steps if observations else self._steps._replace(observation=None)
        steps = jax.tree.map(lambda ring: ring.take(rows, axis=0), stored)
        if self._frames and observations:
            steps = steps._replace(observation=self._frames.get(ids.envs, steps.observation))
        extras = {name: ring.take(rows[:-1], axis=0) for name, ring in self._extras.items()}
        return Trajectory(steps, extras, jax.tree.map(lambda ring: ring.take(slots, axis=0), self._memory))

    def frame_rows(self, ids: SequenceIds) -> np.ndarray:
        """`[T + 1, B, depth]`: the rows of the `FrameStore` that make up the stacks of those sequences."""
        assert self._frames
        return self._frames.rows(ids.envs, self._steps.observation[self._rows(ids, self._sizes.sequence_steps)])

    def set_priorities(self, ids: SequenceIds, priorities: np.ndarray | None) -> None:
        """Sets the priorities of those sequences that are still stored. None gives the highest so far."""
        priorities = np.full(len(ids.envs), np.nan) if priorities is None else np.asarray(priorities, np.float64)
        priorities = rules.usable_priorities(np, priorities, self._highest_priority)
        live = ids.numbers >= self._oldest[ids.envs]
        self._highest_priority[...] = priorities.max(initial=float(self._highest_priority))
        self._tree[self._slots(ids)[live]] = priorities[live] ** self._replay.priority_exponent

    def get_state(self) -> dict[str, np.ndarray]:
        """The whole state, by the names that stored runs use. All but the priorities are the live arrays."""
        return self._by_name(self._frames.get_state() if self._frames else None)

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """Takes on a state from `get_state`. To save RAM, it may be this buffer's own arrays, overwritten in place."""
        for name, array in self._by_name(frames=None).items():
            if array is not state[name]:
                np.copyto(array, state[name])
        if self._frames:
            self._frames.set_state(state["frames.frames"], state["frames.written"])
        self._tree[np.arange(self._num_slots)] = state["priorities"]

    def _by_name(self, frames: dict[str, np.ndarray] | None) -> dict[str, np.ndarray]:
        state = {
            "steps": self._steps._asdict(),
            "extras": self._extras,
            "memory": self._memory,
            "frames": frames,
            "written": self._written,
            "oldest": self._oldest,
            "highest_priority": self._highest_priority,
            "priorities": self._tree[: self._num_slots].copy(),
        }
        named = jax.tree.leaves_with_path(state)
        return {jax.tree_util.keystr(path, simple=True, separator="."): array for path, array in named}

    def _drop_overwritten(self, envs: np.ndarray) -> None:
        """Retires sequences that lose their first period to the next one, or have lost their first frames."""
        while len(envs):
            oldest = SequenceIds(envs, self._oldest[envs])
            gone = oldest.numbers <= self._written[envs] - self._sizes.periods_per_env
            if self._frames:
                (first_rows,) = self._rows(oldest, 1)
                lost_frames = ~self._frames.holds(envs, self._steps.observation[first_rows])
                gone |= lost_frames & (oldest.numbers < self._written[envs])
            envs = envs[gone]
            self._tree[self._slots(oldest)[gone]] = 0.0
            self._oldest[envs] += 1
            if not self._frames:  # Only new frames can overwrite more than one period at a time.
                break

    def _slots(self, ids: SequenceIds) -> np.ndarray:
        return ids.envs * self._sizes.periods_per_env + ids.numbers % self._sizes.periods_per_env

    def _rows(self, ids: SequenceIds, length: int) -> np.ndarray:
        """`[length, B]`: the rows of those sequences' first steps."""
        times = ids.numbers[None] * self._period + np.arange(length)[:, None]
        return ids.envs[None] * self._sizes.steps_per_env + times % self._sizes.steps_per_env


def _write(rings: Tree, places: np.ndarray, values: Tree) -> None:
    for ring, value in zip(jax.tree.leaves(rings), jax.tree.leaves(values), strict=True):
        ring[places] = value


class SumTree:
    """An array of weights under a tree of their partial sums. Drawing and changing a batch of them takes O(log n)."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first
        while not self._levels or size > 1:
            size = math.ceil(size / _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))

    @property
    def total(self) -> float:
        """The sum of all weights."""
        return float(self._levels[-1].sum())

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        return self._levels[0].reshape(-1)[indices]

    def __setitem__(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        for level in self._levels:
            level.reshape(-1)[indices] = weights
            indices = indices // _BRANCHES
            weights = level[indices].sum(-1)  # Summing afresh lets no rounding error build up.

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The index at each fraction, in [0, 1), of the cumulative weight. Its weight is never zero."""
        remaining = fractions * self.total
        indices, rows = np.zeros(len(fractions), np.int64), np.arange(len(fractions))
        for level in reversed(self._levels):
            weights = level[indices]
            ends = weights.cumsum(-1)
            remaining = np.clip(remaining, 0, np.nextafter(ends[:, -1], 0))
            branch = (ends > remaining[:, None]).argmax(-1)
            remaining = remaining - (ends[rows, branch] - weights[rows, branch])
            indices = indices * _BRANCHES + branch
        return indices


class _SourceWithBuffer(BatchSource):
    """A batch source that stores every unroll in a `ReplayBuffer`, after the batches that the unroll makes due.

    Making one traces `Agent.first_priorities`, and allocates nothing. All work on the buffer goes through `_submit`.
    If it is `threaded`, the work is done in a thread of its own, in the same order and so with the same results.
    """

    fresh = False
    _stacker: Stacker | None = None

    def __init__(
        self, agent: Agent, sizes: ReplaySizes, layout: Layout, steps: int, hparams: Hyperparameters, threaded: bool
    ) -> None:
        self.unroll_length, self.batch_length = sizes.replay.period, sizes.sequence_steps - 1
        self.memory_use, self.batches_at_once = {"replay": sizes.bytes}, sizes.replay.batches_at_once
        self._agent, self._sizes, self._batch_size = agent, sizes, layout.batch_size * self.batches_at_once
        self._min_size, self._is_ready = sizes.min_size(steps), False
        self._executor, self._threaded = SerialExecutor("oribi-replay"), threaded
        self._last_call: Future[Any] | None = None
        # Priorities that a device may still be computing, for new sequences and for those of the last batch.
        self._new_priorities: tuple[SequenceIds, jax.Array | None] | None = None
        self._batch_priorities: tuple[SequenceIds, jax.Array] | None = None

        platform = layout.placement.platform
        self._priority_device = platform.cpu if platform.accelerated else None  # so as not to queue behind an update
        self._first_priorities = jax.jit(functools.partial(rules.first_priorities, agent))
        sequences = trajectories.broadcast(sizes.dummy, self.batch_length, len(layout.actor_envs[0]))
        moments = jax.eval_shape(normalizer.initial_moments) if agent.normalize_rewards else None
        jax.eval_shape(self._first_priorities, hparams, moments, trajectories.without_observations(sequences))

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        """The buffer, which is allocated on first use, once the run is known to fit in RAM."""
        return ReplayBuffer(self._sizes, self._stacker.make_store() if self._stacker else None)

    @property
    def ready(self) -> bool:
        self._is_ready = self._is_ready or self._submit(self._has_enough).result()
        return self._is_ready

    def start(self, entropy: tuple[int, ...]) -> None:
        self._rng = np.random.default_rng(entropy)

    def retune(self, agent: Agent) -> None:
        if agent is not self._agent:
            self._agent = agent
            self._submit(lambda: self.buffer.retune(rules.replay_of(agent)))

    def get_state(self) -> State:
        return State(replay=lambda: self._submit(lambda: self.buffer.get_state()).result())

    def set_state(self, stored: StoredState) -> None:
        arrays = self.buffer.get_state()
        if stored.read_host_arrays(REPLAY, into=arrays):
            self.buffer.set_state(arrays)
        else:
            del self.buffer  # The checkpoint has no sound replay. The next use makes an empty buffer.

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        return {"replay_size": int(hosts.sum(self._submit(lambda: self.buffer.size).result()))}

    def abandon(self) -> None:
        self._threaded = False  # Later calls run at once, without waiting for the earlier ones.

    def close(self) -> None:
        self._threaded = False
        self._executor.shutdown(wait=_STOPPING_SECONDS)

    def _submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Calls the function after all earlier ones. Once a call has failed, all later ones raise its error."""
        if not self._threaded:
            outcome: Future[Result] = Future()
            outcome.set_result(function(*arguments))
            return outcome
        earlier = self._last_call

        def call() -> Result:
            if earlier:
                earlier.result()
            return function(*arguments)

        self._last_call = self._executor.submit(call)
        return self._last_call

    def _has_enough(self) -> bool:
        self._apply_new_priorities()
        return self.buffer.has_seen(self._min_size)

    def _store(self, unroll: Unroll) -> None:
        """Adds the unroll. The sequences that it completes can be drawn after `_apply_new_priorities`."""
        self._apply_new_priorities()
        completed = self.buffer.add(unroll.envs, unroll.trajectory)
        if completed is None:
            return
        priorities = None
        if self.buffer.prioritized:
            moments = jax.device_get(unroll.snapshot.reward_moments) if self._agent.normalize_rewards else None
            arguments = unroll.snapshot.hparams, moments, self.buffer.gather(completed, observations=False)
            if self._priority_device:
                arguments = jax.device_put(arguments, self._priority_device)
            priorities = self._first_priorities(*arguments)
        self._new_priorities = completed, priorities

    def _apply_new_priorities(self) -> None:
        if self._new_priorities:
            self.buffer.set_priorities(*jax.device_get(self._new_priorities))
        self._new_priorities = None

    def _note_batch_priorities(self, ids: SequenceIds | None, priorities: jax.Array | None) -> None:
        """Takes the loss's priorities. They are applied one batch late, by when the device has computed them."""
        if self._batch_priorities:
            self._submit(self._apply_batch_priorities, *jax.device_get(self._batch_priorities))
        self._batch_priorities = None if ids is None or priorities is None else (ids, priorities)

    def _apply_batch_priorities(self, ids: SequenceIds, priorities: np.ndarray) -> None:
        # `priorities` has a leading axis of devices. Replayed sequences come first, then fresh unrolls or padding.
        if self.buffer.prioritized:
            self.buffer.set_priorities(ids, priorities.ravel()[: len(ids.envs)])


class _DrawnBatch(NamedTuple):
    ids: SequenceIds
    batch: WholeBatch
    stacks: PackedStacks | None  # in place of the batch's observations, if those are stacks of frames


class ReplaySource(_SourceWithBuffer):
    """Gives `Replay.ratio` replayed steps for each new step, which also holds the actors back.

    Each batch is drawn while the learner has the one before, in another thread where that gains time: on an
    accelerator, or with stacks of frames.
    """

    def __init__(self, agent: Agent, sizes: ReplaySizes, layout: Layout, steps: int, hparams: Hyperparameters) -> None:
        threaded = layout.placement.platform.accelerated or bool(sizes.stack)
        super().__init__(agent, sizes, layout, steps, hparams, threaded)
        if sizes.stack:
            self._stacker = Stacker(agent, sizes, layout)
            self.block_size = self._stacker.share
        self._most_envs = len(layout.actor_envs[0])
        self._set_ratio(agent)
        self._batches_due = 0.0
        self._next_batch: Future[_DrawnBatch] | None = None
        self._storing: Future[None] | None = None

    def start(self, entropy: tuple[int, ...]) -> None:
        super().start(entropy)
        if self._stacker:
            _ = self.buffer  # The stacker reads its frames.
            self._stacker.warm_up()

    def retune(self, agent: Agent) -> None:
        if agent is not self._agent:
            self._set_ratio(agent)
        super().retune(agent)

    def feed(self, unroll: Unroll, all_ready: bool, learn: LearnFromBatch) -> None:
        if all_ready:  # Resets count as steps here, so that every host makes the same number of batches.
            self._batches_due += unroll.trajectory.valid.size * self._batches_per_step
        while self._batches_due >= 1:
            self._batches_due -= 1
            ids, batch, stacks = (self._next_batch or self._submit(self._draw)).result()
            if self._stacker and stacks:
                batch = self._stacker.complete(batch, stacks)
            self._note_batch_priorities(ids, learn(batch))
            self._next_batch = self._submit(self._draw)
        if self._storing:  # Unrolls must not pile up.
            self._storing.result()
        self._storing = self._submit(self._store, unroll)

    def _set_ratio(self, agent: Agent) -> None:
        self._batches_per_step = rules.batches_per_step(agent, self._batch_size)
        if self._batches_per_step * self.batches_at_once * self.unroll_length * self._most_envs > MOST_UPDATES_AT_ONCE:
            raise OribiError(f"The replay ratio takes over {MOST_UPDATES_AT_ONCE:,} updates an unroll. Lower it.")

    def _draw(self) -> _DrawnBatch:
        self._apply_new_priorities()
        ids, weights = self.buffer.draw(self._batch_size, self._rng)
        stacks = self._stacker.send(self.buffer.frame_rows(ids)) if self._stacker else None
        return _DrawnBatch(ids, WholeBatch(self.buffer.gather(ids, observations=stacks is None), weights), stacks)


class MixedSource(_SourceWithBuffer):
    """Puts each fresh unroll in one batch, of which replay fills `Replay.fraction`. Until it is ready, padding does."""

    def __init__(self, agent: Agent, sizes: ReplaySizes, layout: Layout, steps: int, hparams: Hyperparameters) -> None:
        super().__init__(agent, sizes, layout, steps, hparams, threaded=False)
        self._queue = UnrollQueue()

    def feed(self, unroll: Unroll, all_ready: bool, learn: LearnFromBatch) -> None:
        num_replayed = replayed_unrolls(self._agent, self._batch_size)
        self._queue.put(unroll.trajectory)
        for fresh in self._queue.take(self._batch_size - num_replayed):
            ids, batch = self._mixed(fresh, num_replayed) if all_ready and num_replayed else (None, self._padded(fresh))
            self._note_batch_priorities(ids, learn(batch))
        self._store(unroll)
        self._apply_new_priorities()

    def flush(self, run_ends: bool, learn: LearnFromBatch) -> None:
        if run_ends and (rest := self._queue.take_rest()):
            learn(self._padded(rest))

    def _mixed(self, fresh: Trajectory, num_replayed: int) -> tuple[SequenceIds, WholeBatch]:
        """The replayed unrolls come first in the batch, so that their priorities do too."""
        ids, weights = self.buffer.draw(num_replayed, self._rng)
        weights = np.concatenate([weights / weights.max(), np.ones(fresh.num_unrolls, np.float32)])
        return ids, WholeBatch(trajectories.join([self.buffer.gather(ids), fresh]), weights)

    def _padded(self, fresh: Trajectory) -> WholeBatch:
        return WholeBatch(trajectories.pad(fresh, self._batch_size), np.ones(self._batch_size, np.float32))

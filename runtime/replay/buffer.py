"""Sampling in proportion to weights, and changing them, in O(log n) for a whole batch at once.

Stacked observations, kept as a ring of single frames for each env.

The sizes of one host's replay, known before anything is allocated.

Prioritised replay of overlapping sequences, in which each step is stored once.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from oribi.agents.agent import Agent, Replay
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.types import Trajectory, Tree

_BRANCHES = 32  # A wide tree has few levels, and each level costs a round of NumPy calls.


class SumTree:
    """An array of weights, with a tree of their partial sums above it."""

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


_SPARE_SHARE = 0.03  # room for the whole stacks that begin episodes
_XLA_ALIGNMENT = 64  # in bytes


def ring_shape(leaf: Leaf, num_envs: int, steps: int, fewest_steps: int) -> tuple[int, int, int]:
    """`[envs, frames, pixels]`, for about `steps` steps of each env, and `fewest_steps` even if each adds a stack."""
    frames = max(int(steps * (1 + _SPARE_SHARE)), leaf.frames * fewest_steps) + leaf.frames
    return num_envs, frames, leaf.size // leaf.frames


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA can use on a CPU without copying it."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _XLA_ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _XLA_ALIGNMENT :][:size].view(dtype).reshape(shape)


class Frames:
    """The rings of all envs end to end, in host memory: a row of pixels for each frame."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype) -> None:
        self._rows = np.zeros(shape, dtype)

    def write(self, rows: np.ndarray, frames: np.ndarray) -> None:
        """Replaces those rows."""
        self._rows[rows] = frames

    def read(self, rows: np.ndarray) -> np.ndarray:
        """`[..., pixels]` for rows of any shape."""
        frames = _aligned((*rows.shape, self._rows.shape[1]), self._rows.dtype)
        return self._rows.take(rows, axis=0, out=frames, mode="clip")  # Another mode would go through a buffer.

    def get_state(self) -> np.ndarray:
        """All rows. Here they are the live array."""
        return self._rows

    def set_state(self, frames: np.ndarray) -> None:
        """Replaces all rows."""
        if not np.may_share_memory(frames, self._rows):
            np.copyto(self._rows, frames)


class FrameStore:
    """A stack that continues the one before adds one frame, and any other adds them all. Nothing is lost.

    A stack's position is the count of frames that its env had written before the stack's oldest. `frames` has room
    for `shape`, and is a new `Frames` by default.
    """

    def __init__(self, leaf: Leaf, shape: tuple[int, int, int], frames: Frames | None = None) -> None:
        self._leaf, self._shape = leaf, shape
        num_envs, self._length, pixels = shape
        self._frames = frames or Frames((num_envs * self._length, pixels), leaf.encoded_dtype)
        self._written = np.full(num_envs, leaf.frames, np.int64)  # Position 0 is a stack of zeros, for padding.
        self._newest = np.zeros((num_envs, leaf.frames, pixels), leaf.encoded_dtype)  # each env's last stack

    def add(self, envs: np.ndarray, stacks: np.ndarray) -> np.ndarray:
        """Stores `[T, B, ...]` stacks and returns their `[T, B]` positions."""
        depth = self._leaf.frames
        stacks = stacks.reshape(*stacks.shape[:2], depth, -1)
        pairs = zip([self._newest[envs], *stacks[:-1]], stacks, strict=True)
        begins_anew = np.stack([(stack[:, :-1] != previous[:, 1:]).any((1, 2)) for previous, stack in pairs])
        positions = self._written[envs][None] + np.where(begins_anew, depth, 1).cumsum(0) - depth
        is_new = begins_anew[..., None] | (np.arange(depth) == depth - 1)
        self._frames.write(self.rows(envs, positions)[is_new], stacks[is_new])
        self._written[envs], self._newest[envs] = positions[-1] + depth, stacks[-1]
        return positions

    def rows(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`[T, B, frames]`: where the stacks at the `[T, B]` positions of the `[B]` envs lie in `Frames`."""
        places = (positions[..., None] + np.arange(self._leaf.frames)) % self._length
        return envs[:, None] * self._length + places

    def get(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Those stacks, `[T, B, ...]`."""
        return self._frames.read(self.rows(envs, positions)).reshape(*positions.shape, *self._leaf.shape)

    def holds(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Whether each of those stacks is still whole."""
        return positions >= self._written[envs] - self._length

    def get_state(self) -> dict[str, np.ndarray]:
        """The arrays by name, live wherever they are in host memory."""
        return {"frames": self._frames.get_state().reshape(self._shape), "written": self._written}

    def set_state(self, frames: np.ndarray, written: np.ndarray) -> None:
        """Takes on such arrays."""
        frames = frames.reshape(-1, frames.shape[-1])
        self._frames.set_state(frames)
        self._written[:] = written
        (newest_rows,) = self.rows(np.arange(len(written)), written[None] - self._leaf.frames)
        self._newest = frames[newest_rows]


_PRIORITY_BYTES = 8


class ReplaySizes:
    """`dummy` is an unroll of one transition with the shapes that actors give, and `envs` counts this host's."""

    def __init__(self, replay: Replay, unroll_length: int, spec: Spec, dummy: Trajectory, envs: int, hosts: int):
        _check(replay, unroll_length)
        self.replay, self.dummy, self.num_envs, self._hosts = replay, dummy, envs, hosts
        self.sequence_steps = replay.burn_in + unroll_length + 1
        self.sequence_periods = math.ceil(self.sequence_steps / replay.period)  # how many a sequence touches
        self.periods_per_env = replay.capacity // (hosts * envs * replay.period)
        self.steps_per_env = self.periods_per_env * replay.period
        # An older sequence must stay while the newest waits for its priority.
        fewest_steps = (self.sequence_periods + 1) * replay.period
        if self.steps_per_env < fewest_steps:
            raise OribiError(
                f"A replay of {replay.capacity:,} steps cannot hold a sequence for each of {hosts * envs} envs. "
                f"Raise its capacity to {fewest_steps * envs * hosts:,} or more, or lower num_envs."
            )
        # Stacks of frames go to a store of their own, and each step keeps its position there as its observation.
        self.stack: Leaf | None = None
        self.stored_steps = dummy.steps
        if isinstance(spec.observation, Leaf) and spec.observation.frames > 1:
            self.stack = spec.observation
            self.frames_shape = ring_shape(self.stack, envs, self.steps_per_env, fewest_steps)
            self.stored_steps = dummy.steps._replace(observation=np.zeros((1, 1), np.int64))

    @property
    def bytes(self) -> int:
        """What the buffer will allocate."""
        per_step = sum(x[0, 0].nbytes for x in jax.tree.leaves((self.stored_steps, self.dummy.extras)))
        per_period = sum(x[0].nbytes for x in jax.tree.leaves(self.dummy.memory)) + _PRIORITY_BYTES
        return self.num_envs * (per_step * self.steps_per_env + per_period * self.periods_per_env) + self.frames_bytes

    @property
    def frames_bytes(self) -> int:
        """The part of that which holds single frames."""
        return math.prod(self.frames_shape) * self.stack.encoded_dtype.itemsize if self.stack else 0

    def min_size(self, total_steps: int) -> float:
        """The steps that this host's replay needs before learning starts, in a run of so many."""
        return min(self.replay.min_size, self.replay.capacity / 2, total_steps / 2) / self._hosts


def batches_per_step(agent: Agent, batch_size: int) -> float:
    """Batches of so many sequences for each new step, for an agent whose replay has a `ratio`."""
    replay, (epochs, _) = agent.replay(), agent.passes()
    assert replay is not None and replay.ratio is not None
    return replay.ratio / (batch_size * agent.unroll_length * epochs)


def replayed_unrolls(agent: Agent, batch_size: int) -> int:
    """Those in a batch of so many, for an agent whose replay has a `fraction`. At least one unroll is fresh."""
    replay = agent.replay()
    assert replay is not None and replay.fraction is not None
    return min(round(float(replay.fraction) * batch_size), batch_size - 1)


def _check(replay: Replay, unroll_length: int) -> None:
    for name, least in {"capacity": 1, "period": 1, "burn_in": 0, "batches_at_once": 1}.items():
        value = getattr(replay, name)
        if not isinstance(value, int | np.integer) or value < least:
            raise OribiError(f"Replay({name}={value!r}) is not valid: it should be an int of {least} or more.")
    if (replay.ratio is None) == (replay.fraction is None):
        raise OribiError("Replay needs either a ratio, or the fraction of each batch that it fills, and not both.")
    if replay.fraction is not None and not 0 <= replay.fraction < 1:
        raise OribiError(f"Replay(fraction={replay.fraction!r}) is not valid: it should be from 0 to less than 1.")
    if replay.fraction is not None and (replay.burn_in, replay.period, replay.batches_at_once) != (0, unroll_length, 1):
        raise OribiError("Replay(fraction=...) needs period=unroll_length, no burn_in and one batch at once.")
    if replay.ratio is not None and not replay.ratio > 0:
        raise OribiError(f"Replay(ratio={replay.ratio!r}) is not valid: it should be greater than 0.")
    if replay.period > unroll_length:
        raise OribiError(
            f"A sequence every {replay.period} steps with unroll_length={unroll_length} would leave steps "
            "that are never trained on. Shorten the period."
        )


LEAST_PRIORITY = 1e-6


class Keys(NamedTuple):
    """Names sequences for good: a number is never used again, even when its slot is."""

    envs: np.ndarray
    numbers: np.ndarray


class ReplayBuffer:
    """A ring of steps for each env, written a period at a time. Sequence n of an env starts at its period n.

    Each step has a row, and each period a slot for the memory before it and for its sequence's priority. Sequences run
    across episode ends, and each ring starts with a burn-in of padding, so that every episode's first steps are
    trained on. `frames` is as in `FrameStore`.
    """

    def __init__(self, sizes: ReplaySizes, frames: Frames | None = None) -> None:
        self._sizes, self._replay, self._period = sizes, sizes.replay, sizes.replay.period
        rows, self._num_slots = sizes.num_envs * sizes.steps_per_env, sizes.num_envs * sizes.periods_per_env
        timed = sizes.stored_steps, sizes.dummy.extras
        self._steps, self._extras = jax.tree.map(lambda x: np.zeros((rows, *x.shape[2:]), x.dtype), timed)
        self._steps.first[:] = True
        self._memory = jax.tree.map(lambda x: np.zeros((self._num_slots, *x.shape[1:]), x.dtype), sizes.dummy.memory)
        self._frames = FrameStore(sizes.stack, sizes.frames_shape, frames) if sizes.stack else None
        self._padding = math.ceil(self._replay.burn_in / self._period)  # in periods
        self._written = np.full(sizes.num_envs, self._padding, np.int64)  # in periods
        self._oldest = np.zeros(sizes.num_envs, np.int64)  # the number of each env's oldest live sequence
        self._tree = SumTree(self._num_slots)
        self._highest_priority = np.ones(())

    @property
    def size(self) -> int:
        """The capacity in use, in steps. That includes the padding that each env's ring starts with."""
        return int((self._written - self._oldest).sum()) * self._period

    def retune(self, replay: Replay) -> None:
        """Takes on new exponents. A stored priority keeps the old one until it is set again."""
        self._replay = replay

    def has_seen(self, steps: float) -> bool:
        """Whether that many steps have been added, and a sequence can be sampled."""
        added = int((self._written - self._padding).sum()) * self._period
        return added >= steps and self._tree.total > 0

    def add(self, envs: np.ndarray, unroll: Trajectory) -> Keys | None:
        """Stores one period of each env, and returns the sequences that it completes, which need priorities.

        The unroll's last step is left for the next one, which begins with it.
        """
        steps = jax.tree.map(lambda x: x[:-1], unroll.steps)
        if self._frames:
            steps = steps._replace(observation=self._frames.add(envs, steps.observation))
        self._drop_overwritten(envs)
        new = Keys(envs, self._written[envs])
        _write((self._steps, self._extras), self._rows(new, self._period), (steps, unroll.extras))
        _write(self._memory, self._slots(new), unroll.memory)
        self._written[envs] += 1
        completed = Keys(envs, self._written[envs] - self._sizes.sequence_periods)
        return completed if (completed.numbers >= 0).any() else None  # One below 0 counts as retired.

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Keys, np.ndarray]:
        """Sequences by their priorities, and their importance weights before division by the largest."""
        one_from_each_stratum = (np.arange(count) + rng.random(count)) / count
        slots = self._tree.find(one_from_each_stratum)
        envs, places = np.divmod(slots, self._sizes.periods_per_env)
        after_oldest = (places - self._oldest[envs]) % self._sizes.periods_per_env
        keys = Keys(envs, self._oldest[envs] + after_oldest)
        importance_weights = (self._tree[slots] / self._tree.total) ** -self._replay.importance_exponent
        return keys, importance_weights.astype(np.float32)

    def gather(self, keys: Keys, observations: bool = True) -> Trajectory:
        """Those sequences, with or without their observations."""
        rows, slots = self._rows(keys, self._sizes.sequence_steps), self._slots(keys)
        stored = self._steps if observations else self._steps._replace(observation=None)
        steps = jax.tree.map(lambda ring: ring.take(rows, axis=0), stored)
        if self._frames and observations:
            steps = steps._replace(observation=self._frames.get(keys.envs, steps.observation))
        extras = {name: ring.take(rows[:-1], axis=0) for name, ring in self._extras.items()}
        return Trajectory(steps, extras, jax.tree.map(lambda ring: ring.take(slots, axis=0), self._memory))

    def frame_rows(self, keys: Keys) -> np.ndarray:
        """`[T + 1, B, frames]`: where the stacks that those sequences observe lie in `Frames`."""
        assert self._frames
        return self._frames.rows(keys.envs, self._steps.observation[self._rows(keys, self._sizes.sequence_steps)])

    def set_priorities(self, keys: Keys, priorities: np.ndarray | None) -> None:
        """None gives the highest so far, as does a priority that is not finite. Retired sequences are passed over."""
        priorities = np.full(len(keys.envs), np.nan) if priorities is None else np.asarray(priorities, np.float64)
        priorities = np.where(np.isfinite(priorities), np.maximum(priorities, LEAST_PRIORITY), self._highest_priority)
        live = keys.numbers >= self._oldest[keys.envs]
        self._highest_priority[...] = priorities.max(initial=float(self._highest_priority))
        self._tree[self._slots(keys)[live]] = priorities[live] ** self._replay.priority_exponent

    def get_state(self) -> dict[str, np.ndarray]:
        """The whole state, by the names that stored runs use. All but the priorities are the live arrays."""
        return self._by_name(self._frames.get_state() if self._frames else None)

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """Takes on such a state. To save memory, it may be this buffer's own arrays, overwritten in place."""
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
            oldest = Keys(envs, self._oldest[envs])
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

    def _slots(self, keys: Keys) -> np.ndarray:
        return keys.envs * self._sizes.periods_per_env + keys.numbers % self._sizes.periods_per_env

    def _rows(self, keys: Keys, length: int) -> np.ndarray:
        """`[length, B]`: the rows of those sequences' first steps."""
        times = keys.numbers[None] * self._period + np.arange(length)[:, None]
        return keys.envs[None] * self._sizes.steps_per_env + times % self._sizes.steps_per_env


def _write(rings: Tree, places: np.ndarray, values: Tree) -> None:
    for ring, value in zip(jax.tree.leaves(rings), jax.tree.leaves(values), strict=True):
        ring[places] = value

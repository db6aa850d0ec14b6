"""Prioritised replay of overlapping sequences, in which each step is stored once."""

import math
from typing import NamedTuple

import jax
import numpy as np

from oribi.agents.data import Replay
from oribi.agents.replay.frame_store import Frames, FrameStore
from oribi.agents.replay.sizes import ReplaySizes
from oribi.agents.replay.sum_tree import SumTree
from oribi.steps import Trajectory
from oribi.trees import Tree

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
        timed = sizes.stored_steps, sizes.blank.extras
        self._steps, self._extras = jax.tree.map(lambda x: np.zeros((rows, *x.shape[2:]), x.dtype), timed)
        self._steps.first[:] = True
        self._memory = jax.tree.map(lambda x: np.zeros((self._num_slots, *x.shape[1:]), x.dtype), sizes.blank.memory)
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

"""Prioritised replay of overlapping sequences, in which each step is stored once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from oribi.agents.data import Replay
from oribi.agents.replay.frame_store import FrameStore
from oribi.agents.replay.sum_tree import SumTree
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.steps import Trajectory

_LEAST_PRIORITY = 1e-6


class Keys(NamedTuple):
    """Names sequences for good: a number is never used again, even when its slot is."""

    envs: np.ndarray
    numbers: np.ndarray


class ReplayLayout:
    """The sizes of one host's replay, known before anything is allocated."""

    def __init__(self, settings: Replay, unroll_length: int, spec: Spec, blank: Trajectory, envs: int, hosts: int):
        self.settings, self.spec, self.blank, self.num_envs = settings, spec, blank, envs
        self.length = settings.burn_in + unroll_length + 1  # steps in a sequence
        self.span = math.ceil(self.length / settings.period)  # periods that a sequence touches
        self.slots = settings.capacity // (hosts * envs * settings.period)  # periods kept for each env
        if settings.period > unroll_length:
            raise OribiError(
                f"A sequence every {settings.period} steps with unroll_length={unroll_length} would leave steps "
                "that are never trained on. Shorten the period."
            )
        least = self.span + 1  # An older sequence must stay while the newest waits for its priority.
        if self.slots < least:
            raise OribiError(
                f"A replay of {settings.capacity:,} steps cannot hold a sequence for each of {hosts * envs} envs. "
                f"Raise its capacity to {least * settings.period * envs * hosts:,} or more, or lower num_envs."
            )
        self.rows = self.slots * settings.period
        self.stacked = isinstance(spec.observation, Leaf) and spec.observation.frames > 1
        self.frame_sizes = (spec.observation, self.rows, envs, least * settings.period)
        steps = blank.steps._replace(observation=np.zeros((1, 1), np.int64)) if self.stacked else blank.steps
        self.stored = (steps, blank.extras)

    @property
    def bytes(self) -> int:
        total = sum(x[0, 0].nbytes for x in jax.tree.leaves(self.stored)) * self.rows * self.num_envs
        total += (sum(x[0].nbytes for x in jax.tree.leaves(self.blank.memory)) + 8) * self.slots * self.num_envs
        if self.stacked:
            total += math.prod(FrameStore.shape(*self.frame_sizes)) * self.spec.observation.encoded_dtype.itemsize
        return total


class ReplayBuffer:
    """A ring of steps for each env, written a period at a time. Sequence n of an env starts at its period n.

    Sequences run across episode ends, and each env's ring starts with a burn-in of padding, so that the first
    steps of every episode are trained on.
    """

    def __init__(self, layout: ReplayLayout, rng: np.random.Generator) -> None:
        self._layout, self._rng, self._period = layout, rng, layout.settings.period
        envs = layout.num_envs
        self._steps, self._extras = jax.tree.map(
            lambda x: np.zeros((envs * layout.rows, *x.shape[2:]), x.dtype), layout.stored
        )
        self._steps.first[:] = True
        self._memory = jax.tree.map(
            lambda x: np.zeros((envs * layout.slots, *x.shape[1:]), x.dtype), layout.blank.memory
        )
        self._frames = FrameStore(*layout.frame_sizes) if layout.stacked else None
        self._padding = math.ceil(layout.settings.burn_in / self._period)
        self._written = np.full(envs, self._padding, np.int64)  # in periods
        self._oldest = np.zeros(envs, np.int64)  # the number of each env's oldest live sequence
        self._tree = SumTree(envs * layout.slots)
        self._highest_priority = np.ones(())

    @property
    def size(self) -> int:
        """Steps held."""
        return int((self._written - self._oldest).sum()) * self._period

    def has_seen(self, steps: float) -> bool:
        """Whether that many steps have been added, and a sequence can be sampled."""
        added = int((self._written - self._padding).sum()) * self._period
        return added >= steps and self._tree.total > 0

    def add(self, envs: np.ndarray, unroll: Trajectory) -> Keys | None:
        """Stores one period of each env, and returns the sequences that it completes, which need priorities.

        The unroll's last step is left for the next one, which begins with it.
        """
        layout = self._layout
        steps = jax.tree.map(lambda x: x[:-1], unroll.steps)
        if self._frames:
            steps = steps._replace(observation=self._frames.add(envs, steps.observation))
        self._drop_overwritten(envs)
        new = Keys(envs, self._written[envs])
        rows, slots = self._rows(new, self._period), self._slots(new)
        jax.tree.map(lambda ring, x: ring.__setitem__(rows, x), (self._steps, self._extras), (steps, unroll.extras))
        jax.tree.map(lambda ring, x: ring.__setitem__(slots, x), self._memory, unroll.memory)
        self._written[envs] += 1
        completed = Keys(envs, self._written[envs] - layout.span)
        return completed if (completed.numbers >= 0).all() else None

    def sample(self, count: int) -> tuple[Trajectory, np.ndarray, Keys]:
        """Sequences, their importance weights before division by the largest, and their keys."""
        slots = self._tree.find((np.arange(count) + self._rng.random(count)) / count)
        envs, place = np.divmod(slots, self._layout.slots)
        keys = Keys(envs, self._oldest[envs] + (place - self._oldest[envs]) % self._layout.slots)
        weights = (self._tree[slots] / self._tree.total) ** -self._layout.settings.importance_exponent
        return self.gather(keys), weights.astype(np.float32), keys

    def set_priorities(self, keys: Keys, priorities: np.ndarray | None) -> None:
        """None gives the highest so far. Sequences that have left replay since they were named are passed over."""
        priorities = np.full(len(keys.envs), np.nan) if priorities is None else np.asarray(priorities, np.float64)
        priorities = np.where(np.isfinite(priorities), np.maximum(priorities, _LEAST_PRIORITY), self._highest_priority)
        live = keys.numbers >= self._oldest[keys.envs]
        self._highest_priority[...] = priorities.max(initial=float(self._highest_priority))
        self._tree[self._slots(keys)[live]] = priorities[live] ** self._layout.settings.priority_exponent

    def arrays(self) -> dict[str, np.ndarray]:
        """The whole state, by name. All but the priorities are the live arrays, not copies."""
        state = {
            "steps": self._steps._asdict(),
            "extras": self._extras,
            "memory": self._memory,
            "frames": self._frames.arrays if self._frames else None,
            "written": self._written,
            "oldest": self._oldest,
            "highest_priority": self._highest_priority,
            "priorities": self._tree[: self._layout.num_envs * self._layout.slots].copy(),
        }
        named = jax.tree.leaves_with_path(state)
        return {jax.tree_util.keystr(path, simple=True, separator="."): array for path, array in named}

    def restore(self, read_into: Callable[[str, np.ndarray], None]) -> None:
        arrays = self.arrays()
        for name, array in arrays.items():
            read_into(name, array)
        self._tree[np.arange(len(arrays["priorities"]))] = arrays["priorities"]

    def _drop_overwritten(self, envs: np.ndarray) -> None:
        """Retires sequences that lose their first period to the next one, or have lost their first frames."""
        while len(envs):
            oldest = Keys(envs, self._oldest[envs])
            gone = oldest.numbers <= self._written[envs] - self._layout.slots
            if self._frames:
                lost = ~self._frames.holds(envs, self._steps.observation[self._rows(oldest, 1)[0]])
                gone |= lost & (oldest.numbers < self._written[envs])
            envs = envs[gone]
            self._tree[self._slots(oldest)[gone]] = 0.0
            self._oldest[envs] += 1
            if not self._frames:
                break

    def _slots(self, keys: Keys) -> np.ndarray:
        return keys.envs * self._layout.slots + keys.numbers % self._layout.slots

    def _rows(self, keys: Keys, length: int) -> np.ndarray:
        times = keys.numbers[None] * self._period + np.arange(length)[:, None]
        return keys.envs[None] * self._layout.rows + times % self._layout.rows

    def gather(self, keys: Keys, observations: bool = True) -> Trajectory:
        rows, slots = self._rows(keys, self._layout.length), self._slots(keys)
        stored = self._steps if observations else self._steps._replace(observation=None)
        steps = jax.tree.map(lambda ring: ring.take(rows, axis=0), stored)
        if self._frames and observations:
            steps = steps._replace(observation=self._frames.get(keys.envs, steps.observation))
        extras = {name: ring.take(rows[:-1], axis=0) for name, ring in self._extras.items()}
        return Trajectory(steps, extras, jax.tree.map(lambda ring: ring.take(slots, axis=0), self._memory))

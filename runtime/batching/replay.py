"""Batches drawn from replay."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.replay.buffer import Keys
from oribi.agents.replay.sizes import ReplaySizes, batches_per_step
from oribi.errors import OribiError
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.batching.errands import Errands
from oribi.runtime.batching.replay_store import ReplayStore
from oribi.runtime.batching.source import MOST_UPDATES_AT_ONCE, BatchSource
from oribi.runtime.batching.stacking import Packed, Stacker
from oribi.runtime.component import State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.learn import WholeBatch
from oribi.runtime.monitoring.progress import Clock
from oribi.steps import Trajectory


class _Drawn(NamedTuple):
    keys: Keys
    importance_weights: np.ndarray
    sequences: Trajectory
    frames: Packed | None  # in place of their observations, if those are stacks


class ReplaySource(BatchSource):
    """Stores unrolls and gives a fixed number of batches for each, which also holds the actors back.

    Each batch is drawn while the learner has the one before, so priorities are applied one batch late. On an
    accelerator or with stacks of frames, all work on the buffer is done in a thread of its own, in the same order.
    """

    fresh = False

    def __init__(self, agent: Agent, sizes: ReplaySizes, layout: Layout, total_steps: int, clock: Clock) -> None:
        replay = sizes.replay
        self.unroll_length, self.batch_length = replay.period, sizes.sequence_steps - 1
        self.memory_use, self.batches_at_once = {"replay": sizes.bytes}, replay.batches_at_once
        self._batch_size, self._most_envs = layout.batch_size * replay.batches_at_once, len(layout.actor_envs[0])
        self._min_size, self._is_ready = sizes.min_size(total_steps), False
        self._stacker = Stacker(agent, sizes, layout) if sizes.stack else None
        self.block_size = self._stacker.share if self._stacker else None
        self.store = ReplayStore(agent, sizes, layout, clock, self._stacker.make_frames if self._stacker else None)
        self._errands = Errands(threaded=layout.placement.platform.accelerated or bool(self._stacker))
        self._tune(agent)
        self._batches_due = 0.0
        self._next: Future[_Drawn] | None = None
        self._storing: Future[None] | None = None
        self._unapplied: tuple[Keys, jax.Array] | None = None

    @property
    def ready(self) -> bool:
        self._is_ready = self._is_ready or self._errands.start(self._has_enough).result()
        return self._is_ready

    def start(self, entropy: tuple[int, ...]) -> None:
        self._rng = np.random.default_rng(entropy)
        if self._stacker:
            _ = self.store.buffer
            self._stacker.warm_up()

    def steer(self, agent: Agent) -> None:
        if agent is not self._tuned_to:
            self._tune(agent)
            self._errands.start(self.store.retune, agent)

    def batches(self, unroll: Unroll, all_ready: bool) -> Iterator[WholeBatch]:
        if all_ready:  # Resets count as steps here, so that every host makes the same number of batches.
            self._batches_due += unroll.trajectory.valid.size * self._batches_per_step
        while self._batches_due >= 1:
            self._batches_due -= 1
            drawn, self._next = (self._next or self._errands.start(self._draw)).result(), None
            self._last_keys = drawn.keys
            batch = WholeBatch(drawn.sequences, drawn.importance_weights)
            yield self._stacker.complete(batch, drawn.frames) if self._stacker and drawn.frames else batch
        if self._storing:  # Unrolls must not pile up.
            self._storing.result()
        self._storing = self._errands.start(self.store.add, unroll)

    def set_priorities(self, priorities: jax.Array | None) -> None:
        if self._unapplied:
            self._errands.start(self.store.set_priorities, *jax.device_get(self._unapplied))
        self._unapplied = None if priorities is None else (self._last_keys, priorities)
        self._next = self._errands.start(self._draw)

    def get_state(self) -> State:
        return State(replay=lambda: self._errands.start(lambda: self.store.buffer.get_state()).result())

    def set_state(self, stored: StoredState) -> None:
        self.store.restore(stored)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        return {"replay_size": int(hosts.sum(self._errands.start(lambda: self.store.buffer.size).result()))}

    def abandon(self) -> None:
        self._errands.abandon()

    def close(self) -> None:
        self._errands.close()

    def _tune(self, agent: Agent) -> None:
        self._tuned_to, self._batches_per_step = agent, batches_per_step(agent, self._batch_size)
        if self._batches_per_step * self.batches_at_once * self.unroll_length * self._most_envs > MOST_UPDATES_AT_ONCE:
            raise OribiError(f"The replay ratio takes over {MOST_UPDATES_AT_ONCE:,} updates an unroll. Lower it.")

    def _has_enough(self) -> bool:
        self.store.catch_up()
        return self.store.buffer.has_seen(self._min_size)

    def _draw(self) -> _Drawn:
        self.store.catch_up()
        buffer = self.store.buffer
        keys, importance_weights = buffer.draw(self._batch_size, self._rng)
        frames = self._stacker.pack(buffer.frame_rows(keys)) if self._stacker else None
        return _Drawn(keys, importance_weights, buffer.gather(keys, observations=frames is None), frames)

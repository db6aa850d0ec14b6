"""Batches that are partly fresh and partly replayed."""

from collections.abc import Iterator

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.replay.buffer import Keys
from oribi.agents.replay.sizes import ReplaySizes, replayed_unrolls
from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.batching.queue import UnrollQueue
from oribi.runtime.batching.replay_store import ReplayStore
from oribi.runtime.batching.source import BatchSource
from oribi.runtime.component import State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.learn import WholeBatch
from oribi.runtime.monitoring.progress import Clock
from oribi.steps import Trajectory


class MixedSource(BatchSource):
    """Each fresh unroll is in one batch, and replay fills the rest of it. Until replay is ready, padding does."""

    fresh = False

    def __init__(self, agent: Agent, sizes: ReplaySizes, layout: Layout, total_steps: int, clock: Clock) -> None:
        self.unroll_length = self.batch_length = agent.unroll_length
        self.memory_use = {"replay": sizes.bytes}
        self.store, self._queue = ReplayStore(agent, sizes, layout, clock), UnrollQueue()
        self._agent, self._batch_size, self._min_size = agent, layout.batch_size, sizes.min_size(total_steps)
        self._last_keys: Keys | None = None
        self._unapplied: tuple[Keys, jax.Array] | None = None

    @property
    def ready(self) -> bool:
        return self.store.buffer.has_seen(self._min_size)

    def start(self, entropy: tuple[int, ...]) -> None:
        self._rng = np.random.default_rng(entropy)

    def steer(self, agent: Agent) -> None:
        if agent is not self._agent:
            self._agent = agent
            self.store.retune(agent)

    def batches(self, unroll: Unroll, all_ready: bool) -> Iterator[WholeBatch]:
        num_replayed = replayed_unrolls(self._agent, self._batch_size)
        self._queue.put(unroll.trajectory)
        for fresh in self._queue.take(self._batch_size - num_replayed):
            yield self._with_replay(fresh, num_replayed) if all_ready and num_replayed else self._padded(fresh)
        self.store.add(unroll)
        self.store.catch_up()

    def leftovers(self, run_ends: bool) -> Iterator[WholeBatch]:
        return map(self._padded, self._queue.take_rest() if run_ends else ())

    def set_priorities(self, priorities: jax.Array | None) -> None:
        if self._unapplied:  # They are applied one batch late, by when the device has finished them.
            self.store.set_priorities(*jax.device_get(self._unapplied))
        self._unapplied = (self._last_keys, priorities) if self._last_keys and priorities is not None else None

    def get_state(self) -> State:
        return State(replay=self.store.buffer.get_state)

    def set_state(self, stored: StoredState) -> None:
        self.store.restore(stored)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        return {"replay_size": int(hosts.sum(self.store.buffer.size))}

    def _with_replay(self, fresh: Trajectory, num_replayed: int) -> WholeBatch:
        """The replayed unrolls come first, so that their priorities do too."""
        self._last_keys, weights = self.store.buffer.draw(num_replayed, self._rng)
        weights = np.concatenate([weights / weights.max(), np.ones(fresh.num_unrolls, np.float32)])
        return WholeBatch(trajectories.join([self.store.buffer.gather(self._last_keys), fresh]), weights)

    def _padded(self, fresh: Trajectory) -> WholeBatch:
        self._last_keys = None
        return WholeBatch(trajectories.pad(fresh, self._batch_size), np.ones(self._batch_size, np.float32))

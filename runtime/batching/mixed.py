"""Batches that are partly fresh and partly replayed."""

from collections.abc import Iterator

import numpy as np

from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.batching.queue import UnrollQueue
from oribi.runtime.batching.replay import ReplaySource
from oribi.runtime.learning.learn import WholeBatch
from oribi.steps import Trajectory


class MixedSource(ReplaySource):
    """Each fresh unroll is in one batch, and replay fills the rest of it. Until replay is ready, padding does."""

    def start(self, entropy: tuple[int, ...]) -> None:
        super().start(entropy)
        self._queue = UnrollQueue()

    def batches(self, unroll: Unroll, all_ready: bool) -> Iterator[WholeBatch]:
        assert self._replay.fraction is not None
        num_replayed = min(round(self._replay.fraction * self._batch_size), self._batch_size - 1)
        self._queue.put(unroll.trajectory)
        self._last_keys = None
        for fresh in self._queue.take(self._batch_size - num_replayed):
            yield self._with_replay(fresh, num_replayed) if all_ready and num_replayed else self._padded(fresh)
        self._store(unroll)
        self._apply_priorities()

    def last_batches(self) -> Iterator[WholeBatch]:
        return map(self._padded, self._queue.take_rest())

    def _with_replay(self, fresh: Trajectory, num_replayed: int) -> WholeBatch:
        """The replayed unrolls come first, so that their priorities do too."""
        replayed, weights, self._last_keys = self.buffer.sample(num_replayed, self._rng)
        weights = np.concatenate([weights / weights.max(), np.ones(fresh.num_unrolls, np.float32)])
        return WholeBatch(trajectories.join([replayed, fresh]), weights)

    def _padded(self, fresh: Trajectory) -> WholeBatch:
        return WholeBatch(trajectories.pad(fresh, self._batch_size), np.ones(self._batch_size, np.float32))

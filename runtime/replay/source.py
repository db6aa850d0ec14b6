"""Work that is done in the order in which it is asked for, whether in another thread or not.

A replay buffer in a run: what enters it gets its first priorities from the agent.

Batches drawn from replay.

Batches that are partly fresh and partly replayed.
"""

import functools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.agent import make_batch
from oribi.errors import OribiError
from oribi.networks import normalizer
from oribi.process import Result
from oribi.runtime import trajectories
from oribi.runtime.act import Unroll
from oribi.runtime.batches import MOST_UPDATES_AT_ONCE, BatchSource, UnrollQueue
from oribi.runtime.component import REPLAY, State, StoredState
from oribi.runtime.devices import Layout
from oribi.runtime.gradient import reward_scale
from oribi.runtime.hosts import Hosts
from oribi.runtime.hyperparameters import traced_agent
from oribi.runtime.learn import WholeBatch
from oribi.runtime.metrics import Hyperparameters
from oribi.runtime.replay.buffer import Frames, Keys, ReplayBuffer, ReplaySizes, batches_per_step, replayed_unrolls
from oribi.runtime.replay.frames import Packed, Stacker
from oribi.types import Trajectory, Tree

_STOPPING_SECONDS = 30.0


class Errands:
    """A serial executor. Once a call has failed, so do all later ones, so nobody need wait just to hear of an error.

    Its thread is a daemon, unlike a `ThreadPoolExecutor`'s, because a call may wait for ever on a blocked device.
    """

    def __init__(self, threaded: bool) -> None:
        self._threaded = threaded
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="oribi-replay_0", daemon=True)

    def start(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Calls the function after all earlier errands. Without a thread, that is now."""
        outcome: Future[Result] = Future()
        if not self._threaded:
            outcome.set_result(function(*arguments))
            return outcome
        if self._thread.ident is None:
            self._thread.start()
        self._calls.put((outcome, lambda: function(*arguments)))
        return outcome

    def abandon(self) -> None:
        """Lets the thread end after the errands that were started. Later ones run at once, without waiting for them."""
        self._threaded = False
        self._calls.put(None)

    def close(self) -> None:
        """Ends the thread, and waits for it unless it is stuck."""
        self.abandon()
        if self._thread.is_alive():
            self._thread.join(_STOPPING_SECONDS)

    def _work(self) -> None:
        failure = None
        for outcome, call in iter(self._calls.get, None):
            try:
                if failure:
                    raise failure
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(failure := error)


class ReplayStore:
    """Making one traces `first_priorities`, and allocates nothing. Only one thread at a time may use it."""

    def __init__(
        self,
        agent: Agent,
        sizes: ReplaySizes,
        layout: Layout,
        hparams: Hyperparameters,
        frames: Callable[[], Frames] | None = None,
    ) -> None:
        self._agent, self._sizes, self._make_frames = agent, sizes, frames
        self._prioritized = sizes.replay.priority_exponent > 0
        platform = layout.placement.platform
        self._beside_the_learner = platform.cpu if platform.accelerated else None  # so as not to queue behind an update
        self._unapplied: list[tuple[Keys, jax.Array | None]] = []
        self._first_priorities = jax.jit(functools.partial(first_priorities, agent))
        sequences = trajectories.broadcast(sizes.dummy, sizes.sequence_steps - 1, len(layout.actor_envs[0]))
        moments = jax.eval_shape(normalizer.initial_moments) if agent.normalize_rewards else None
        jax.eval_shape(self._first_priorities, hparams, moments, trajectories.without_observations(sequences))

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        """It is allocated on first use, once the run is known to fit in memory."""
        return ReplayBuffer(self._sizes, self._make_frames() if self._make_frames else None)

    def retune(self, agent: Agent) -> None:
        """Takes on the agent's present exponents."""
        replay = agent.replay()
        assert replay is not None
        self._prioritized = replay.priority_exponent > 0
        self.buffer.retune(replay)

    def add(self, unroll: Unroll) -> None:
        """The sequences that it completes can be drawn after the next `add` or `catch_up`."""
        self.catch_up()
        completed = self.buffer.add(unroll.envs, unroll.trajectory)
        if completed is None:
            return
        priorities = None
        if self._prioritized:
            moments = jax.device_get(unroll.snapshot.reward_moments) if self._agent.normalize_rewards else None
            arguments = unroll.snapshot.hparams, moments, self.buffer.gather(completed, observations=False)
            if self._beside_the_learner:
                arguments = jax.device_put(arguments, self._beside_the_learner)
            priorities = self._first_priorities(*arguments)
        self._unapplied.append((completed, priorities))

    def catch_up(self) -> None:
        """Waits for the first priorities that are being computed, and applies them."""
        for keys, priorities in self._unapplied:
            self.buffer.set_priorities(keys, jax.device_get(priorities))
        self._unapplied = []

    def set_priorities(self, keys: Keys, priorities: np.ndarray) -> None:
        """Takes the learner's, which have an axis of devices and end in those of whatever else was in the batch."""
        if self._prioritized:
            self.buffer.set_priorities(keys, priorities.ravel()[: len(keys.envs)])

    def restore(self, stored: StoredState) -> None:
        """If the checkpoint has no sound replay, the buffer stays empty."""
        arrays = self.buffer.get_state()
        if stored.read_host_arrays(REPLAY, into=arrays):
            self.buffer.set_state(arrays)
        else:
            del self.buffer  # The next use makes an empty one.


def first_priorities(
    agent: Agent, hparams: Hyperparameters, reward_moments: Tree, sequences: Trajectory
) -> jax.Array | None:
    """`Agent.first_priorities` for sequences without their observations, as a pure function."""
    agent = traced_agent(agent, hparams)
    priorities = agent.first_priorities(make_batch(agent, sequences, reward_scale(agent, reward_moments)))
    if priorities is not None and priorities.size != sequences.num_unrolls:
        raise OribiError(
            f"{type(agent).__name__}.first_priorities returned shape {priorities.shape}, "
            f"but ({sequences.num_unrolls},) is needed."
        )
    return priorities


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

    def __init__(
        self, agent: Agent, sizes: ReplaySizes, layout: Layout, total_steps: int, hparams: Hyperparameters
    ) -> None:
        replay = sizes.replay
        self.unroll_length, self.batch_length = replay.period, sizes.sequence_steps - 1
        self.memory_use, self.batches_at_once = {"replay": sizes.bytes}, replay.batches_at_once
        self._batch_size, self._most_envs = layout.batch_size * replay.batches_at_once, len(layout.actor_envs[0])
        self._min_size, self._is_ready = sizes.min_size(total_steps), False
        self._stacker = Stacker(agent, sizes, layout) if sizes.stack else None
        self.block_size = self._stacker.share if self._stacker else None
        self.store = ReplayStore(agent, sizes, layout, hparams, self._stacker.make_frames if self._stacker else None)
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


class MixedSource(BatchSource):
    """Each fresh unroll is in one batch, and replay fills the rest of it. Until replay is ready, padding does."""

    fresh = False

    def __init__(
        self, agent: Agent, sizes: ReplaySizes, layout: Layout, total_steps: int, hparams: Hyperparameters
    ) -> None:
        self.unroll_length = self.batch_length = agent.unroll_length
        self.memory_use = {"replay": sizes.bytes}
        self.store, self._queue = ReplayStore(agent, sizes, layout, hparams), UnrollQueue()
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

"""The running whole: actors feed the learner, one round at a time, and hosts agree after each."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oribi.envs.batched import EnvEvents, EnvOptions
from oribi.envs.source import env_seeds
from oribi.errors import RunFailed
from oribi.runtime import columns
from oribi.runtime.acting.act import make_key
from oribi.runtime.acting.actor_threads import Actors, Snapshot, Unroll
from oribi.runtime.acting.rollouts import ScannedRollout, SteppedRollout
from oribi.runtime.blueprint import Blueprint
from oribi.runtime.episodes import Episodes
from oribi.runtime.feeds import QueueFeed, ReplayFeed
from oribi.runtime.hosts import Hosts
from oribi.runtime.stopwatch import Stopwatch

_ENV_STREAM, _ACTOR_STREAM, _FEED_STREAM = 1, 2, 3
_log = logging.getLogger("oribi")


class Verdict(NamedTuple):
    """What all hosts agreed on after a round."""

    signal: int  # 0 unless one of them was told to stop
    save: bool


class System:
    """The learner must hold its state before this is made. Random streams follow from the seed and `steps`."""

    def __init__(self, blueprint: Blueprint, steps: int = 0) -> None:
        self._blueprint, self._settings, self._hosts = blueprint, blueprint.settings, blueprint.hosts
        self.learner, self.steps = blueprint.learner, steps
        self.episodes, self.stopwatch, self.restarts = Episodes(blueprint.local_envs), Stopwatch(), 0
        self.earlier_restarts = 0  # before the run was resumed; they do not count against the budget
        self._events, self._lags = EnvEvents(), [0, 0]
        self._seconds_reported: dict[str, Counter[str]] = {"actor": Counter(), "learner": Counter()}
        self._resources = contextlib.ExitStack()
        feed = blueprint.agent, self.learner, blueprint.batch_width, np.random.default_rng(self._stream(_FEED_STREAM))
        self.feed: QueueFeed | ReplayFeed = QueueFeed(*feed)
        if layout := blueprint.replay:
            min_size = min(layout.settings.min_size, layout.settings.capacity / 2, self._settings.steps / 2)
            self.feed = ReplayFeed(*feed, layout, min_size / self._hosts.count, self.stopwatch)

    def start(self) -> None:
        blueprint = self._blueprint
        indices = [envs + self._hosts.rank * blueprint.local_envs for envs in blueprint.actor_envs]
        rollouts = [self._open_rollout(actor, envs) for actor, envs in enumerate(indices)]
        positions = [(envs / max(1, self._settings.num_envs - 1)).astype(np.float32) for envs in indices]
        self._actors = Actors(rollouts, positions, self._settings)
        self._resources.callback(self._actors.stop)
        self._actors.start(self._snapshot())
        if self._settings.jit:  # The learner compiles while the actors do.
            self.learner.warm_up(blueprint.blank_batch(), blueprint.minibatch_width)

    def close(self) -> None:
        self._resources.close()

    def advance(self, signal: Callable[[], int], save_due: bool) -> Verdict:
        """Learns from one round of unrolls. If any host fails, every host raises, with the learner's state whole."""
        self.stopwatch.lap("other")
        unrolls: list[Unroll] = []
        failure = None
        try:
            unrolls = self._actors.receive(give_up=lambda: bool(signal()))
            for unroll in unrolls:
                self._note_events(unroll.events)
        except Exception as error:
            failure = error
        self.stopwatch.lap("wait")
        counts = [int(unroll.trajectory.valid.sum()) for unroll in unrolls]
        agreed = self._hosts.gather(
            steps=sum(counts), signal=signal(), save=save_due, failed=bool(failure), ready=self.feed.ready
        )
        if agreed["failed"].any():
            raise failure or RunFailed(f"The host of rank {agreed['failed'].argmax()} failed. Its output says why.")
        verdict = Verdict(int(agreed["signal"].max()), bool(agreed["save"].any()))
        if verdict.signal:
            return verdict

        clock = self._clock()
        allowance = self._settings.steps - self.steps - int(agreed["steps"][: self._hosts.rank].sum())
        for unroll, count in zip(unrolls, counts, strict=True):
            if count > allowance:  # The run ends on its last step exactly.
                unroll = unroll._replace(trajectory=columns.keep_first_steps(unroll.trajectory, allowance))
            allowance -= count
            envs = self._blueprint.actor_envs[unroll.actor]
            self._lags = [self._lags[0] + self.learner.updates - unroll.snapshot.updates, self._lags[1] + 1]
            self.feed.add(unroll, envs, clock, learn=bool(agreed["ready"].all()))
            self.episodes.add(envs, unroll.trajectory)
        self.steps = min(self._settings.steps, self.steps + int(agreed["steps"].sum()))
        if self.finished:
            self.feed.flush(clock)
        self.learner.settle()
        if not self.finished:
            self._actors.release(unrolls, self._snapshot())
        self.stopwatch.lap("learn")
        return verdict

    @property
    def finished(self) -> bool:
        return self.steps >= self._settings.steps

    def seconds(self) -> dict[str, Counter[str]]:
        """Time so far by activity, for the learner and summed over the actors."""
        by_actor = (Counter(dict(rollout.stopwatch.seconds)) for rollout in self._actors.rollouts)
        return {"actor": sum(by_actor, Counter()), "learner": self.stopwatch.seconds.copy()}

    def take_metrics(self, alone: bool = False) -> dict[str, Any]:
        """Counts, and means since the last call. All hosts call this together, unless it is for this one `alone`."""
        recent = np.reshape(self.episodes.recent, (-1, 2))
        info, self._events = self._events.info, EnvEvents()
        local: dict[str, float] = {
            "episodes": self.episodes.count,
            "env_restarts": self.earlier_restarts + self.restarts,
            "recent": len(recent),
        }
        local |= dict(zip(("episode_return", "episode_length"), recent.sum(0), strict=True))
        local["replay_size"] = self.feed.buffer.size if isinstance(self.feed, ReplayFeed) else 0
        for key in self._settings.info_keys:
            local |= {f"info/{key}": sum(info[key]), f"count/{key}": len(info[key])}
        total = {
            name: float(values.sum()) for name, values in (Hosts() if alone else self._hosts).gather(**local).items()
        }

        metrics: dict[str, Any] = {name: int(total[name]) for name in ("episodes", "env_restarts")}
        means = {"episode_return": "recent", "episode_length": "recent"}
        means |= {f"info/{key}": f"count/{key}" for key in self._settings.info_keys}
        metrics |= {name: total[name] / total[count] for name, count in means.items() if total[count]}
        metrics |= {"updates": self.learner.updates, "skipped_updates": self.learner.skipped_updates}
        metrics |= self.learner.take_metrics()
        if isinstance(self.feed, ReplayFeed):
            metrics["replay_size"] = int(total["replay_size"])
        (lag, unrolls), self._lags = self._lags, [0, 0]
        metrics["policy_lag"] = lag / max(unrolls, 1)
        for role, seconds in self.seconds().items():
            spent, self._seconds_reported[role] = seconds - self._seconds_reported[role], seconds
            metrics[f"{role}_wait"] = spent["wait"] / (spent.total() or 1)
        return metrics

    def _open_rollout(self, actor: int, indices: np.ndarray) -> SteppedRollout:
        blueprint, settings, placement = self._blueprint, self._settings, self._blueprint.placement
        share = len(range(actor, blueprint.workers, len(placement.actors)))
        envs = blueprint.source.open(
            env_seeds(range(indices[0], indices[-1] + 1), *self._stream(_ENV_STREAM)),
            max(share, 1) if blueprint.workers else 0,
            EnvOptions(settings.info_keys, settings.max_restarts > 0, settings.env_timeout),
        )
        self._resources.callback(envs.close)
        key = make_key(*self._stream(_ACTOR_STREAM), actor)
        common = blueprint.model, blueprint.act, blueprint.actor_unroll_length, key, placement.actors[actor]
        if placement.on_cpu and settings.jit and (traced := envs.traced()):
            return ScannedRollout(traced, envs, *common)
        # Observations stay on the device if whole unrolls make up a batch; cutting them there would recompile.
        whole = {len(group) for group in blueprint.actor_envs} == {len(indices)} and not blueprint.batch_width % len(
            indices
        )
        keep = whole and not blueprint.replay and (not placement.on_cpu or settings.actor_devices > 0)
        return SteppedRollout(envs, *common, keep_on=placement.learner[0] if keep else None)

    def _note_events(self, events: EnvEvents) -> None:
        for fault in events.faults:
            if self.restarts >= self._settings.max_restarts:
                raise RunFailed(f"Envs have failed more than max_restarts={self.restarts} times. {fault}")
            self.restarts += 1
            _log.warning(f"Restart {self.restarts} of at most {self._settings.max_restarts}: {fault}")
        self._events.merge(events)

    def _stream(self, purpose: int) -> tuple[int, ...]:
        return self._settings.seed, purpose, self._hosts.rank, *divmod(self.steps, 2**32)

    def _clock(self) -> np.ndarray:
        return np.array([self.steps, self.steps / self._settings.steps], np.float32)

    def _snapshot(self) -> Snapshot:
        state = self.learner.state
        return Snapshot(state.params, state.rewards, self.learner.updates, self._clock())

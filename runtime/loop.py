"""The training loop of a run with actors. Every host runs it, a round at a time and in step with the others."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from oribi.errors import OribiError
from oribi.runtime.acting.collector import Collector, EnvCall
from oribi.runtime.batching.source import BatchSource
from oribi.runtime.components import Components, StopRequested
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.platform import find_platform
from oribi.runtime.keys import Stream, host_stream
from oribi.runtime.learning.learner import Learner
from oribi.runtime.reporting import Report, Reporter
from oribi.runtime.rounds import receive_round


@dataclasses.dataclass(frozen=True)
class ActorLoop(Components):
    """A collector feeds a source of batches, which feeds the learner."""

    learner: Learner
    batch_source: BatchSource
    collector: Collector

    def train_until_report(self, hosts: Hosts, reporter: Reporter, signal: Callable[[], int]) -> Report:
        if awaited := ", ".join(sorted(self.collector.awaited_calls)):
            raise OribiError(
                f"The run called its envs' {awaited} in a way that cannot be repeated from what is stored. Resume it "
                "with an oribi.Trainer, and repeat that call_envs before you iterate. If the call is not needed, "
                "delete its lines from changes.jsonl."
            )
        with self.timed():
            return self._train(hosts, reporter, signal)

    def _train(self, hosts: Hosts, reporter: Reporter, signal: Callable[[], int]) -> Report:
        collector, source, learner = self.collector, self.batch_source, self.learner
        progress, steering = self.progress, self.steering
        while True:
            this_round = receive_round(self, hosts, signal, reporter.wants_report())
            if this_round.failure or this_round.signal:
                reporter.report()  # All hosts make it together, so that the checkpoint has all their counts.
                raise this_round.failure or StopRequested(this_round.signal)

            clock = steering.clock
            source.steer(steering.agent)
            for unroll in this_round.unrolls:
                learner.observe(unroll)
                for batch in source.batches(unroll, this_round.ready):
                    source.set_priorities(learner.learn(batch, clock))
            progress.advance(this_round.steps, collector.least_seconds(this_round.unrolls))
            for batch in source.leftovers(run_ends=progress.finished):
                learner.learn(batch, clock)

            if not progress.finished:
                collector.publish(learner.snapshot(steering.clock))
            for unroll in this_round.unrolls:
                self.episodes.add(unroll.envs, unroll.trajectory, progress.steps)
                self.env_monitor.read_info(unroll.envs, unroll.trajectory, unroll.events, unroll.begins_anew)
            learner.end_round(last=progress.finished)
            if report := reporter.after_round(this_round.report_wanted):
                return report

    @property
    def batch_length(self) -> int:
        return self.batch_source.batch_length

    def start(
        self, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = (), awaited_calls: Collection[str] = ()
    ) -> None:
        self.batch_source.start(host_stream(seed, Stream.REPLAY, hosts.rank, self.progress.steps))
        self.collector.awaited_calls = frozenset(awaited_calls)
        snapshot = self.learner.snapshot(self.steering.clock)
        # The learner compiles while the actors do, except on several GPUs. There, a CUDA call that synchronises while
        # a collective starts can hang the process.
        devices = hosts.count * len(jax.tree.leaves(snapshot.params)[0].sharding.device_set)
        in_turn = find_platform().accelerated and devices > 1
        if in_turn:
            self.learner.warm_up()
        self.collector.start(snapshot, self.progress.steps, calls)
        if not in_turn:
            self.learner.warm_up()

    def call_envs(self, call: EnvCall) -> list[Any]:
        results = self.collector.call_envs(call)
        self.collector.awaited_calls -= {call.name}
        return results

    def seconds(self) -> dict[str, Counter[str]]:
        return {"actor": self.collector.seconds()} | super().seconds()

    def close(self) -> None:
        self.batch_source.close()
        self.collector.close()

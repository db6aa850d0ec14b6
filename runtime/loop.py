"""The training loop of a run with actors. Every host runs it, a round at a time and in step with the others."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from oribi.runtime.acting.collector import Collector, EnvCall
from oribi.runtime.batching.source import BatchSource
from oribi.runtime.components import Components, StopRequested
from oribi.runtime.hardware.hosts import Hosts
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
        collector, source, learner = self.collector, self.batch_source, self.learner
        progress, steering = self.progress, self.steering
        progress.start()
        while True:
            this_round = receive_round(self, hosts, signal, reporter.wants_report())
            if this_round.signal:
                reporter.report()
                raise StopRequested(this_round.signal)

            clock = steering.clock
            source.steer(steering.agent)
            for unroll in this_round.unrolls:
                learner.observe(unroll)
                for batch in source.batches(unroll, this_round.ready):
                    source.set_priorities(learner.learn(batch, clock))
            progress.advance(this_round.steps)
            for batch in source.leftovers(run_ends=progress.finished):
                learner.learn(batch, clock)

            if not progress.finished:
                collector.publish(learner.snapshot(steering.clock))
            for unroll in this_round.unrolls:
                self.episodes.add(unroll.envs, unroll.trajectory, progress.steps)
            learner.end_round(last=progress.finished)
            if report := reporter.after_round(this_round.report_wanted):
                return report

    @property
    def batch_length(self) -> int:
        return self.batch_source.batch_length

    def start(self, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = ()) -> None:
        self.batch_source.start(host_stream(seed, Stream.REPLAY, hosts.rank, self.progress.steps))
        self.collector.start(self.learner.snapshot(self.steering.clock), self.progress.steps, calls)
        self.learner.warm_up()  # It compiles while the actors do.

    def call_envs(self, call: EnvCall) -> list[Any]:
        return self.collector.call_envs(call)

    def seconds(self) -> dict[str, Counter[str]]:
        return {"actor": self.collector.seconds()} | super().seconds()

    def close(self) -> None:
        self.batch_source.close()
        self.collector.close()

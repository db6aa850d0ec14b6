"""The host's side of a compiled loop. It hears reports and nothing else."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from oribi.errors import OribiError
from oribi.runtime.acting.collector import EnvCall
from oribi.runtime.compiled.member import Member
from oribi.runtime.components import Components, StopRequested
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Report, Reporter


@dataclasses.dataclass(frozen=True)
class CompiledLoop(Components):
    """A run whose envs, replay and learner all live in one compiled program."""

    member: Member

    most_steps_between_reports = 1_000_000

    @property
    def batch_length(self) -> int:
        return self.member.shared.rounds.source.batch_length

    def start(
        self, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = (), awaited_calls: Collection[str] = ()
    ) -> None:
        """Its group starts with the first call."""

    def train_until_report(self, hosts: Hosts, reporter: Reporter, signal: Callable[[], int]) -> Report:
        self.member.group.warm_up()
        with self.timed():
            while True:
                self.learner.stopwatch.lap("other")
                stop, wanted = self.member.group.advance(reporter.steps_until_due(), signal, reporter.wants_report())
                self.learner.stopwatch.lap("compiled")
                failure = self.member.failure()
                if failure or stop:
                    reporter.report()  # All hosts make it together, so that the checkpoint has all their counts.
                    raise failure or StopRequested(stop)
                if report := reporter.after_round(wanted):
                    return report

    def call_envs(self, call: EnvCall) -> list[Any]:
        raise OribiError(f"JAX envs are pure functions, and have no methods to call, such as {call.name}.")

    def close(self) -> None:
        self.member.stopped = True

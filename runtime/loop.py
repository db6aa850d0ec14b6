"""The training loop. Every host runs it, a round at a time and in step with the others."""

from collections.abc import Callable, Sequence

from oribi.runtime.acting.collector import EnvCall
from oribi.runtime.assembly import Components
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.keys import Stream, host_stream
from oribi.runtime.reporting import Report, Reporter
from oribi.runtime.rounds import receive_round


class StopRequested(Exception):
    """A signal reached one of the hosts, and all have stopped at the same step."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def start(components: Components, hosts: Hosts, seed: int, calls: Sequence[EnvCall] = ()) -> None:
    """Sets the actors going, after those calls of their envs. The learner must have its state by now."""
    progress, learner, steering = components.progress, components.learner, components.steering
    components.batch_source.start(host_stream(seed, Stream.REPLAY, hosts.rank, progress.steps))
    components.collector.start(learner.snapshot(steering.clock), progress.steps, calls)
    learner.warm_up()  # It compiles while the actors do.


def train_until_report(components: Components, hosts: Hosts, reporter: Reporter, signal: Callable[[], int]) -> Report:
    """Collects and learns until a report is due. `signal` returns the number of any signal that asks for a stop."""
    collector, source, learner = components.collector, components.batch_source, components.learner
    progress, steering = components.progress, components.steering
    progress.start()
    while True:
        this_round = receive_round(components, hosts, signal, reporter.wants_report())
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
            components.episodes.add(unroll.envs, unroll.trajectory, progress.steps)
        learner.end_round(last=progress.finished)
        if report := reporter.after_round(this_round.report_wanted):
            return report

"""Training several runs on a JAX env, in as few compiled programs as they allow."""

import contextlib
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from oribi.agents import Agent
from oribi.errors import OribiError, RunFailed
from oribi.experiments.logs.display import Display
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.signals import StopSignals, stop_for
from oribi.experiments.training.setup import Experiment, set_up_together
from oribi.experiments.training.starting import start
from oribi.experiments.training.summary import describe_experiment
from oribi.experiments.training.trainer import Run, failing_as_a_run, refusing_without_memory
from oribi.networks import Network
from oribi.runtime.compiled.loop import CompiledLoop
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Reporter
from oribi.runtime.serving.policy import Policy


@dataclasses.dataclass
class _Running:
    experiment: Experiment
    loop: CompiledLoop
    reporter: Reporter
    resources: contextlib.ExitStack
    failure: str | None = None
    policy: Policy | None = None

    @property
    def goes_on(self) -> bool:
        return not (self.loop.member.stopped or self.loop.progress.finished)

    def after_call(self) -> None:
        try:
            self.loop.member.check()
            self.reporter.after_round(self.reporter.wants_report())
        except (OribiError, OSError) as error:
            self.failure = str(error)
        if self.failure or self.loop.progress.finished:
            self.close()

    def close(self) -> None:
        try:
            with self.resources:
                if self.loop.progress.started and not self.loop.member.stopped:
                    self.resources.callback(self.take_result)  # It is taken even if saving fails.
                    self.reporter.stop(alone=False)
        except Exception as error:  # The other runs must still be saved.
            self.failure = self.failure or str(error)

    def take_result(self) -> Run:
        """The run as it ended. If its state was lost with a device, the policy is the one that it started with."""
        self.policy = self.policy or Policy(self.experiment.trained_model(), self.experiment.config.run.seed)
        return Run(self.policy, self.loop.progress.steps, self.reporter.reports)


def train_together(
    runs: Sequence[tuple[Agent, RunSettings]], env: Any, network: Network | None
) -> list[tuple[Run, str | None]]:
    """Trains them to their ends, or saves them all on a signal. Returns each with the reason if it has failed.

    All are started before any trains, so a refusal costs no work. Their programs then run one after another.
    """
    with StopSignals() as signals, contextlib.ExitStack() as closing:
        experiments = set_up_together(runs, env, network, signal=lambda: signals.received)
        with refusing_without_memory():
            running = [_start(experiment, signals, closing) for experiment in experiments]
        for group in dict.fromkeys(run.loop.member.group for run in running):
            members = [run for run in running if run.loop.member.group is group]
            try:
                if stop := _train_program(members, signals):
                    raise stop_for(stop)
            except RunFailed as error:  # The other programs' runs are not affected.
                for run in members:
                    run.failure = run.failure or (None if run.loop.progress.finished else str(error))
            group.release()
    return [(run.take_result(), run.failure) for run in running]


def _start(experiment: Experiment, signals: StopSignals, closing: contextlib.ExitStack) -> _Running:
    if not isinstance(loop := experiment.components, CompiledLoop):
        raise OribiError(f"train_seeds needs a JAX env and jit. For {experiment.source.name}, use oribi sweep.")
    resources = closing.enter_context(contextlib.ExitStack())
    return _Running(experiment, loop, start(experiment, signals, resources, quiet=True), resources)


def _train_program(running: list[_Running], signals: StopSignals) -> int:
    """Trains and saves the runs of one program. Returns the number of any signal that has stopped it."""
    settings = running[0].experiment.config.run
    display = Display(settings.steps, min(run.loop.progress.steps for run in running), settings.quiet)
    with signals.deferred(), failing_as_a_run(), contextlib.ExitStack() as closing:
        closing.callback(display.close)
        for run in running:
            closing.callback(run.close)
        first = describe_experiment(running[0].experiment)
        display.say(f"{len(running)} runs in one program, of which this is the first:\n{first}")
        return _train(running, signals, display)


def _train(running: list[_Running], signals: StopSignals, display: Display) -> int:
    """Returns the number of any signal that has stopped it. A run that is ahead reports a little late."""
    group, shown = running[0].loop.member.group, 0
    for run in running:
        if run.goes_on:
            group.warm_up()
            run.loop.progress.start()
    while active := [run for run in running if run.goes_on]:
        slowest = min(active, key=lambda run: run.loop.progress.steps)
        stop, _ = group.advance(slowest.reporter.steps_until_due(), lambda: signals.received)
        if stop:
            return stop
        for run in active:
            run.after_call()
        latest = [run.reporter.reports[-1] for run in active if run.reporter.reports]
        if latest and (step := min(report["step"] for report in latest)) > shown:
            shown = step
            summary = {"step": shown, "steps_per_second": statistics.fmean(each["steps_per_second"] for each in latest)}
            scores = [report["episode_return"] for report in latest if "episode_return" in report]
            display.on_report(summary | ({"episode_return": statistics.fmean(scores)} if scores else {}), Hosts())
    return 0

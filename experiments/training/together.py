"""The loop of several runs that share one compiled program. Each has its own folder, listeners and fate."""

import contextlib
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from oribi.agents import Agent
from oribi.errors import OribiError
from oribi.experiments.logs.display import Display
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.signals import StopSignals, stop_for
from oribi.experiments.training.setup import Experiment, set_up_together
from oribi.experiments.training.starting import start
from oribi.experiments.training.summary import describe_experiment
from oribi.experiments.training.trainer import Run, failing_as_a_run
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

    @property
    def goes_on(self) -> bool:
        return not (self.loop.member.stopped or self.loop.progress.finished)

    def after_call(self) -> None:
        try:
            self.loop.member.check()
            self.reporter.after_round(self.reporter.wants_report())
        except OribiError as error:
            self.failure = str(error)
        if self.failure or self.loop.progress.finished:
            self.close()

    def close(self) -> None:
        try:
            with self.resources:
                if self.loop.progress.started and not self.loop.member.stopped:
                    self.reporter.stop(alone=False)
        except OribiError as error:
            self.failure = self.failure or str(error)


def train_together(
    runs: Sequence[tuple[Agent, RunSettings]], env: Any, network: Network | None
) -> list[tuple[Run, str | None]]:
    """Trains them to their ends, or saves them all on a signal. Returns each with the reason if it has failed."""
    with StopSignals() as signals, contextlib.ExitStack() as closing:
        experiments = set_up_together(runs, env, network, signal=lambda: signals.received)
        running = [_start(experiment, signals, closing) for experiment in experiments]
        settings = experiments[0].config.run
        display = Display(settings.steps, _slowest(running), settings.quiet)
        closing.callback(display.close)
        display.say(
            f"{len(runs)} runs in one program, of which this is the first:\n{describe_experiment(experiments[0])}"
        )
        with signals.deferred(), failing_as_a_run():
            stop = _train(running, signals, display)
            closing.close()
    if stop:
        raise stop_for(stop)
    return [(_result(run), run.failure) for run in running]


def _start(experiment: Experiment, signals: StopSignals, closing: contextlib.ExitStack) -> _Running:
    if not isinstance(loop := experiment.components, CompiledLoop):
        raise OribiError(f"train_seeds needs a JAX env and jit. For {experiment.source.name}, use oribi sweep.")
    resources = closing.enter_context(contextlib.ExitStack())
    run = _Running(experiment, loop, start(experiment, signals, resources, quiet=True), resources)
    closing.callback(run.close)
    return run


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


def _slowest(running: list[_Running]) -> int:
    return min(run.loop.progress.steps for run in running)


def _result(run: _Running) -> Run:
    policy = Policy(run.experiment.trained_model(), run.experiment.config.run.seed)
    return Run(policy, run.loop.progress.steps, run.reporter.reports)

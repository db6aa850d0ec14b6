"""Starting an experiment: its folder is opened, its state is made or resumed, and its listeners are gathered."""

import contextlib
import logging
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import jax

from oribi.errors import OribiError
from oribi.experiments.evaluation.evaluator import Evaluator
from oribi.experiments.logs.advice import Advice
from oribi.experiments.logs.display import Display
from oribi.experiments.logs.episode_log import EpisodeLog
from oribi.experiments.logs.metrics_log import MetricsLog
from oribi.experiments.logs.profile import Profile
from oribi.experiments.logs.silence import SilenceWarnings
from oribi.experiments.logs.wandb_log import WandbLog
from oribi.experiments.signals import StopSignals
from oribi.experiments.storage import changes
from oribi.experiments.storage.first_weights import Weights, first_weights
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.recording.provenance import describe_start, warn_of_changes
from oribi.experiments.storage.run_folder import RunFolder, locked, read_reports
from oribi.experiments.storage.saving.checkpointer import Checkpointer
from oribi.experiments.storage.saving.checkpoints import Checkpoints
from oribi.experiments.storage.saving.resuming import resume
from oribi.experiments.storage.trust import remember_own_run
from oribi.experiments.training.compilation_cache import can_use_cache, compilation_cache
from oribi.experiments.training.setup import Experiment
from oribi.experiments.training.summary import describe_experiment
from oribi.process import SharedChange
from oribi.runtime.acting.collector import EnvCall
from oribi.runtime.reporting import Listener, Report, Reporter

_MORE_OPEN_FILES = 2048  # Each stored run holds its lock open, and `train_seeds` takes up to 1,024 runs.
_SPARE_OPEN_FILES = 32  # for writing logs and checkpoints
_log = logging.getLogger("oribi")


def start(
    experiment: Experiment, signals: StopSignals, resources: contextlib.ExitStack, quiet: bool = False
) -> Reporter:
    """Gets everything going, unless the run is finished already. All that must be closed is left on `resources`."""
    try:
        return _start(experiment, signals, resources, quiet or experiment.config.run.quiet)
    except OSError as error:
        place = error.filename or experiment.config.run.out
        raise OribiError(f"The run cannot start: {error.strerror or error}, at {place}.") from error


def _start(experiment: Experiment, signals: StopSignals, resources: contextlib.ExitStack, quiet: bool) -> Reporter:
    settings, hosts, components = experiment.config.run, experiment.layout.hosts, experiment.components
    progress = components.progress
    if settings.compilation_cache and can_use_cache(experiment.layout):
        resources.enter_context(compilation_cache.held())
    folder = RunFolder(settings.out).path if settings.out else None
    if folder and hosts.leads:
        resources.enter_context(_room_for_locks.held())
        _check_open_files()
        resources.enter_context(locked(folder, "trainer"))
    resumed = folder is not None and resume(folder, components, hosts, settings)
    calls, awaited_calls = _repeat_changes(experiment, folder) if folder and resumed else ([], set())
    weights: Weights = {}
    if not resumed:
        weights, account = first_weights(settings, experiment.model)
        components.learner.initialize(settings.seed, weights)
        if account and hosts.leads:
            _log.warning(account)
    earlier_reports = (
        [report for report in read_reports(folder) if report["step"] <= progress.steps] if folder and resumed else []
    )

    display = Display(settings.steps, progress.steps, quiet or not hosts.leads)
    display.say(describe_experiment(experiment))
    if resumed:
        outlook = "It is finished; raise steps to extend it." if progress.finished else "Resuming."
        display.say(f"{settings.out} is at step {progress.steps:,}. {outlook}")
    if progress.finished:
        return Reporter(components, hosts, [], _report_period(experiment), earlier_reports)

    experiment.running.set()
    resources.callback(experiment.running.clear)
    resources.callback(components.close)
    components.start(hosts, settings.seed, calls, awaited_calls)
    if folder and hosts.leads:
        _record_start(experiment, folder, resumed, weights)
    listeners = []
    for listener in _listeners(experiment, folder, resumed, earlier_reports, display, signals):
        listeners.append(listener)
        resources.callback(listener.close)
    return Reporter(components, hosts, listeners, _report_period(experiment), earlier_reports)


@contextlib.contextmanager
def _higher_limit_on_open_files() -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + _MORE_OPEN_FILES, hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


_room_for_locks = SharedChange(_higher_limit_on_open_files)


def _check_open_files() -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if len(os.listdir("/dev/fd")) + _SPARE_OPEN_FILES > limit:
        raise OribiError(
            f"This process may open only {limit:,} files, and each stored run holds one. "
            "Train fewer runs at once, or raise the hard limit that `ulimit -Hn` shows."
        )


def _repeat_changes(experiment: Experiment, folder: Path) -> tuple[list[EnvCall], set[str]]:
    """Sets again what the user had set by the checkpoint's step, and returns `changes.calls_to_repeat`."""
    agent, step = experiment.config.agent, experiment.components.progress.steps
    made = changes.read_changes(folder, step)
    settings = changes.changed_settings(made, type(agent))
    lowered = experiment.record.agent["learning_rate"] != RunFolder(folder).read().agent.get("learning_rate")
    if lowered and "learning_rate" in settings:  # A run that has diverged resumes with the rate that it is given.
        settings["learning_rate"] = agent.learning_rate
        if experiment.layout.hosts.leads:
            changes.add_settings(folder, step, {"learning_rate": agent.learning_rate})
    if settings:
        experiment.components.steering.set(settings)
    return changes.calls_to_repeat(made)


def _record_start(experiment: Experiment, folder: Path, resumed: bool, weights: Weights) -> None:
    """Writes the record. `weights` are those that a new run was given, whose digest tells their sources apart."""
    step = experiment.components.progress.steps
    earlier = experiment.record.starts if resumed else []
    this_start = describe_start(step, experiment.record, experiment.config, experiment.source, experiment.model)
    if earlier:
        warn_of_changes(earlier[-1], this_start)
    run = experiment.record.run | ({"init_digest": digest(jax.tree.leaves(list(weights.values())))} if weights else {})
    RunFolder(folder).write(experiment.record.model_copy(update={"run": run, "starts": [*earlier, this_start]}))
    remember_own_run(experiment.record)
    Checkpoints(folder).tidy()


def _listeners(
    experiment: Experiment,
    folder: Path | None,
    resumed: bool,
    earlier_reports: list[Report],
    display: Display,
    signals: StopSignals,
) -> Iterator[Listener]:
    """In the order in which they hear a report. They come one by one, so each is closed if the next fails."""
    settings, hosts, components = experiment.config.run, experiment.layout.hosts, experiment.components
    if settings.evaluate_every:
        yield Evaluator(experiment.source, experiment.trained_model, components, experiment.layout, settings, signals)
    yield display
    if folder and hosts.leads:
        yield MetricsLog(folder, components.progress.steps)
    if folder:
        yield EpisodeLog(folder, components.episodes, experiment.layout)
    if settings.wandb_project and hosts.leads:
        yield WandbLog(settings.wandb_project, experiment.record, folder)
    if folder:
        saved_step = components.progress.steps if resumed else None
        yield Checkpointer(folder, components, hosts, settings, saved_step, display.say)
    if settings.profile and hosts.leads:
        yield Profile(components)
    if hosts.leads:
        yield Advice(f"Seed {settings.seed}", experiment.record.agent, settings.steps, earlier_reports)
    yield SilenceWarnings(settings.steps, settings.info_keys, earlier_reports)


def _report_period(experiment: Experiment) -> int:
    """A hundredth of the run, up to the loop's own limit unless that would make more than 10,000 reports."""
    settings = experiment.config.run
    usual = min(settings.steps // 100, experiment.components.most_steps_between_reports)
    return settings.report_every or max(1, usual, settings.steps // 10_000)

"""Keeping compiled code from one start to the next.

What a run is about to do, in words.

Starting an experiment: its folder is opened, its state is made or resumed, and its listeners are gathered.
"""

import contextlib
import logging
import os
import resource
import zlib
from collections.abc import Iterator
from pathlib import Path

import flax.linen as nn
import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from oribi.envs.wrappers import name_of
from oribi.errors import OribiError, format_bytes
from oribi.experiments.evaluation import Evaluator
from oribi.experiments.loggers import (
    Advice,
    Display,
    EpisodeLog,
    MetricsLog,
    Profile,
    SilenceWarnings,
    WandbLog,
    format_rows,
)
from oribi.experiments.setup import Experiment
from oribi.experiments.signals import StopSignals
from oribi.experiments.storage import logs as changes
from oribi.experiments.storage.checkpointer import Checkpointer, resume
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.encoding import digest
from oribi.experiments.storage.first_weights import Weights, first_weights
from oribi.experiments.storage.recording import describe_start, warn_of_changes
from oribi.experiments.storage.run_folder import RunFolder, locked, read_reports
from oribi.experiments.storage.trust import remember_own_run
from oribi.networks import torsos
from oribi.networks.built_model import BuiltModel
from oribi.process import SharedChange
from oribi.runtime.act import EnvCall
from oribi.runtime.devices import Layout
from oribi.runtime.loop import Listener, Report, Reporter
from oribi.specs import Leaf
from oribi.types import named_leaves


def can_use_cache(layout: Layout) -> bool:
    """Whether this run's hosts can use the compilation cache. All hosts call this together.

    Only rank 0 fills the cache, and hosts may hang if some start from cached code and others do not. So several must
    all see the same entries. Under jax 0.12, CPU hosts hang even then.
    """
    if layout.hosts.count == 1:
        return True
    listing = zlib.crc32(repr(sorted(entry.name for entry in _folder().glob("*"))).encode())
    return layout.placement.platform.accelerated and len(set(layout.hosts.gather(listing=listing)["listing"])) == 1


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "oribi"


@contextlib.contextmanager
def _configured() -> Iterator[None]:
    if jax.config.values["jax_compilation_cache_dir"]:  # The user has a cache already.
        yield
        return
    ours = {
        "jax_compilation_cache_dir": str(_folder()),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
        # JAX goes on if it cannot write an entry, but XLA's autotuning cache would fail the compilation.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: jax.config.values[name] for name in ours}
    _configure(ours)
    try:
        yield
    finally:
        _configure(before)


def _configure(options: dict[str, object]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads the folder's name only once otherwise.


compilation_cache = SharedChange(_configured)


def describe_experiment(experiment: Experiment) -> str:
    """A table of the agent, env, spaces, network, batch, devices and memory use."""
    agent, _, settings = experiment.config
    source, spec, layout = experiment.source, experiment.model.spec, experiment.layout
    placement = layout.placement
    protocol = f", protocol {source.atari_protocol}" if source.atari_protocol else ""
    name = f"{len(spec.tasks)} tasks ({', '.join(spec.tasks)})" if spec.tasks else source.name
    players = f" players, {source.width} in each game" if source.are_players else ""
    stepping = "on the cluster" if settings.remote_actors else source.describe(layout.workers)
    rows = {
        "agent": f"{type(agent).__name__}, preset {settings.preset}, {settings.steps:,} steps",
        "env": f"{name} x {settings.num_envs}{players}, {stepping}{protocol}",
    }
    if source.wrappers:
        rows["wrappers"] = ", ".join(map(name_of, source.wrappers))
    rows |= {path: _describe_observed(leaf) for path, leaf in named_leaves(spec.observation, "observation")}
    rows |= {path: str(leaf) for path, leaf in named_leaves(spec.action, "action")}
    if spec.mask_source:
        rows["action mask"] = f"from {spec.mask_origin}"
    devices = f"{len(placement.learner)} x {placement.learner[0].device_kind}"
    simulated = " (simulated on one CPU)" if placement.platform.simulated and len(placement.learner) > 1 else ""
    without_jit = "" if settings.jit else ", without jit"
    acting = "the CPU" if placement.acts_on_host else f"device {sorted({device.id for device in placement.actors})}"
    acting = f"{len(placement.actors)} on {acting}, {settings.pacing} pacing" + (
        ", envs stepping apart" if layout.steps_asynchronously else ""
    )
    acting = "in the learner's compiled loop" if source.jittable and settings.jit else acting
    batch_steps = experiment.components.batch_length + 1
    rows |= {
        "network": " -> ".join(_layers(experiment.model)),
        "parameters": _describe_parameters(experiment.model),
        "batch": f"[{batch_steps}, {agent.batch_size}, ...] as steps + 1, unrolls",
        "learner": f"{devices}{simulated} on each of {layout.hosts.count} host(s){without_jit}",
        "actors": f"{acting}, lag {settings.lag}",
        "memory use": ", ".join(f"{name} {format_bytes(size)}" for name, size in experiment.memory_use.items()),
    }
    for component in experiment.components:
        rows |= component.describe()
    if settings.out:
        rows["out"] = str(settings.out)
    return format_rows(rows)


def _describe_observed(leaf: Leaf) -> str:
    """What a Box of several axes holds can only be guessed."""
    is_open_to_doubt = leaf.kind == "box" and (len(leaf.shape) > 1 or leaf.taken_as)
    return f"{leaf}, taken as {leaf.role} (observe_as changes that)" if is_open_to_doubt else str(leaf)


def _layers(model: BuiltModel) -> list[str]:
    network = model.network
    if isinstance(network.torso, nn.Module):
        layers = [type(network.torso).__name__]
    else:
        inputs = named_leaves(model.spec.observation)
        layers = ["; ".join(f"{path} {torsos.describe_encoder(leaf, network)}".strip() for path, leaf in inputs)]
        layers += [f"dense {size} {network.activation}" for size in torsos.dense_widths(model.spec, network)]
    if network.previous_action:
        layers.append("with previous action")
    if network.previous_reward:
        layers.append("with previous reward")
    if isinstance(network.memory, nn.Module):
        layers.append(type(network.memory).__name__)
    elif network.memory != "none":
        layers.append(f"{network.memory} {network.memory_size}")
    return [*layers, type(model.tower.head).__name__]


def _describe_parameters(model: BuiltModel) -> str:
    notes = [f"{sum(x.size for x in jax.tree.leaves(model.trainable(model.param_shapes))):,}"]
    if model.own_parts.declared:
        notes.append(f"with the agent's {' and '.join(model.own_parts.declared)}")
    if model.network.frozen:
        notes.append(f"besides the frozen {' and '.join(model.network.frozen)}")
    if model.network.separate_value:
        notes.append("separate policy and value")
    if model.normalizer.active:
        notes.append("normalised input")
    return ", ".join(notes)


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
        experiment.components.scheduler.set(settings)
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

"""The public ways to train.

Training several runs on a JAX env, in as few compiled programs as they allow.

Many runs on a JAX env, in as few compiled programs as they allow.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
import reprlib
import statistics
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, SupportsFloat, Unpack

import jax

from oribi.agents import Agent
from oribi.errors import HostLost, OribiError, RunFailed, first_line
from oribi.experiments.config import RunKeywords, RunSettings
from oribi.experiments.loggers import Display
from oribi.experiments.setup import Experiment, set_up, set_up_together
from oribi.experiments.signals import StopSignals, stop_for
from oribi.experiments.start import describe_experiment, start
from oribi.experiments.storage import logs as changes
from oribi.experiments.storage.run_folder import RunFolder
from oribi.networks import Network
from oribi.runtime.act import EnvCall
from oribi.runtime.compiled.loop import CompiledLoop
from oribi.runtime.hosts import Hosts
from oribi.runtime.loop import Reporter, StopRequested
from oribi.runtime.policy import Policy

_OUT_OF_MEMORY = (
    " A device is out of memory. Lower batch_size, num_envs or any replay_capacity, or end what else uses it."
)


@dataclasses.dataclass(frozen=True)
class Run:
    """What `train` returns.

    Attributes:
        policy: the policy at the end of training.
        steps: agent steps over all envs, hosts and starts of the run.
        metrics: every report, oldest first. docs/runs.md lists their keys.
    """

    policy: Policy
    steps: int
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)


def train(agent: Agent, env: Any, *, network: Network | None = None, **settings: Unpack[RunKeywords]) -> Run:
    """Trains an agent to the end of its steps. With `out`, it saves as it goes and resumes a run that is there.

    Args:
        agent: the algorithm and its settings, such as `oribi.Impala()`.
        env: an id from envpool or gymnasium, "module:attribute", a class, or a function that makes an env.
        network: its settings or your own Flax modules. By default, the preset's network.
        **settings: those of the run, such as `steps`, `seed` and `out`. docs/settings.md explains each.

    Returns:
        The policy and the reports. At a prompt or in a notebook, an interrupt returns the run so far.

    Raises:
        OribiError: if the run is refused, or fails.
    """
    with Trainer(agent, env, network=network, **settings) as trainer:
        try:
            for _ in trainer:
                pass
        except KeyboardInterrupt:
            interactive = hasattr(sys, "ps1")
            if not interactive:
                raise
    return Run(trainer.policy, trainer.steps, trainer.metrics)


class Trainer:
    """`train`, one report at a time. Iterate over it inside a `with` block; leaving the block saves.

    Attributes:
        metrics: every report so far, with those of a resumed run's earlier starts.
    """

    def __init__(self, agent: Agent, env: Any, *, network: Network | None = None, **settings: Unpack[RunKeywords]):
        """Checks everything and starts the actors.

        Args:
            agent: the algorithm and its settings, such as `oribi.Impala()`.
            env: an id from envpool or gymnasium, "module:attribute", a class, or a function that makes an env.
            network: its settings or your own Flax modules. By default, the preset's network.
            **settings: those of the run, such as `steps`, `seed` and `out`. docs/settings.md explains each.
        """
        with contextlib.ExitStack() as resources:
            self._signals = resources.enter_context(StopSignals())
            run_settings, signals = RunSettings(**settings), self._signals  # type: ignore[arg-type]
            self._experiment = set_up(agent, env, network, run_settings, signal=lambda: signals.received)
            with refusing_without_memory():
                self._reporter = start(self._experiment, self._signals, resources)
            self._release = weakref.finalize(self, resources.pop_all().close)
        self._components, self._hosts = self._experiment.components, self._experiment.layout.hosts
        self._lost_a_host = False
        self._folder_to_write = RunFolder(run_settings.out).path if run_settings.out and self._hosts.leads else None
        self.metrics = self._reporter.reports

    @property
    def steps(self) -> int:
        """Agent steps so far, over all envs and hosts."""
        return self._components.progress.steps

    @property
    def policy(self) -> Policy:
        """The policy as it is now. Later training does not change it."""
        return Policy(self._experiment.trained_model(), self._experiment.config.run.seed)

    def set(self, **settings: Any) -> None:
        """Changes float settings of the agent from the next update on. On several hosts, call it alike on each.

        Nothing is compiled. The change is stored, and reports show it as `setting/NAME`. A setting that would not take
        effect is refused, such as one that is read only at the start.

        Args:
            **settings: a number or a schedule for each, such as `learning_rate=1e-4`.
        """
        self._check_open()
        with self._signals.deferred():
            self._components.scheduler.check_effect(settings)
            validated = self._components.scheduler.set(settings)
            if validated and self._folder_to_write:
                changes.add_settings(self._folder_to_write, self.steps, validated)

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every training env on this host, after the unrolls that actors have under way.

        An env that is restarted, or made anew on resuming, gets the latest call of each method again.

        Args:
            name: the method's, such as "set_level".
            *args: its arguments.
            **kwargs: its keywords.

        Returns:
            Each env's result.
        """
        self._check_open()
        call = EnvCall(name, args, kwargs)
        results = self._components.call_envs(call)
        if results and self._folder_to_write:
            changes.add_call(self._folder_to_write, self.steps, call)
        return results

    def log(self, **metrics: SupportsFloat) -> None:
        """Adds numbers of your own to the latest report and its logs. Before the first report, they go into that.

        Args:
            **metrics: by name. One that is not finite is left out.
        """
        self._check_open()
        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[name] = float(value)
            except (TypeError, ValueError):
                raise OribiError(f"log takes single numbers, but {name} is {reprlib.repr(value)}.") from None
        with self._signals.deferred():
            self._reporter.add({name: number for name, number in numbers.items() if math.isfinite(number)})

    def save(self) -> None:
        """Writes a checkpoint of the present step, and returns once it is on the disk."""
        self._check_open()
        if not self._experiment.config.run.out:
            raise OribiError("This run has no folder to save in. Give the Trainer an out.")
        with self._signals.deferred():
            self._reporter.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Trains, and yields each report. After a `break`, iterating again goes on from there."""
        self._check_open()
        while not self._components.progress.finished:
            with self._signals.deferred(), failing_as_a_run():
                report = self._next_report()
            yield report

    def close(self) -> None:
        """Saves, and stops all threads and workers. The policy and the metrics stay available."""
        if not self._release.alive:
            return
        with self._signals.deferred():
            try:
                if self._components.progress.started:
                    self._reporter.stop(alone=self._lost_a_host)
            finally:
                self._release()

    def _check_open(self) -> None:
        if not self._release.alive:
            raise OribiError("This Trainer is closed. Make a new one; with the same out, it resumes.")

    def _next_report(self) -> dict[str, Any]:
        try:
            return self._components.train_until_report(self._hosts, self._reporter, lambda: self._signals.received)
        except StopRequested as request:
            self.close()
            raise stop_for(request.signal) from None
        except HostLost as error:
            self._lost_a_host = True
            self._components.learner.abandon_round()
            self.close()
            if self._signals.received:
                raise stop_for(self._signals.received, alone=True) from None
            raise RunFailed(str(error)) from None


@contextlib.contextmanager
def refusing_without_memory() -> Iterator[None]:
    """A block that starts a run, in which a device's lack of memory is a refusal with the remedy."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OribiError(f"The run cannot start: {first_line(error)}{_OUT_OF_MEMORY}") from error


@contextlib.contextmanager
def failing_as_a_run() -> Iterator[None]:
    """A block of training, in which a refusal or a lack of memory is a failure of the run."""
    try:
        yield
    except OribiError as error:
        raise RunFailed(str(error)) from error.__cause__
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        remedy = _OUT_OF_MEMORY if "RESOURCE_EXHAUSTED" in str(error) else ""
        raise RunFailed(f"Training failed with a {type(error).__name__}: {first_line(error)}{remedy}") from error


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


MOST_RUNS = 1024
_log = logging.getLogger("oribi")


def train_seeds(
    agent: Agent | Sequence[Agent],
    env: Any,
    *,
    seeds: Iterable[int],
    network: Network | None = None,
    **settings: Unpack[RunKeywords],
) -> list[Run]:
    """Trains a run for each seed on a JAX env, all at once. With `out`, each is stored as an ordinary run inside it.

    Args:
        agent: as for `train`, or a list of agents. Those that differ only in float settings share a program.
        env: a JAX env, as an id with its `backend` or as an object.
        seeds: those of the runs. Agents times seeds may be up to 1,024.
        network: as for `train`.
        **settings: as for `train`, without `seed`.

    Returns:
        The runs of the first agent in the order of their seeds, then those of the next. One that has failed, with a
        warning, has fewer `steps` than the others.

    Raises:
        OribiError: if the runs are refused, or all fail.
    """
    agents = list(agent) if isinstance(agent, Sequence) else [agent]
    if "seed" in settings or not isinstance(seeds, Iterable):
        raise OribiError("train_seeds takes a list of seeds and no seed, as in seeds=range(8).")
    common = RunSettings(**settings)  # type: ignore[arg-type]
    each_seed = [common.replace(seed=seed) for seed in itertools.islice(seeds, MOST_RUNS + 1)]
    if not 1 <= len(agents) * len(each_seed) <= MOST_RUNS:
        raise OribiError(f"train_seeds takes from 1 to {MOST_RUNS:,} runs, counted as agents times seeds.")
    if len({each.seed for each in each_seed}) < len(each_seed):
        raise OribiError("A seed is given twice, and would give the same run twice.")
    runs = [
        (one, each.replace(out=common.out / folder / f"seed{each.seed}") if common.out else each)
        for one, folder in zip(agents, _folders(len(agents)), strict=True)
        for each in each_seed
    ]
    outcomes = train_together(runs, env, network)
    failures = [(settings, failure) for (_, settings), (_, failure) in zip(runs, outcomes, strict=True) if failure]
    if len(failures) == len(runs):
        raise RunFailed(f"All {len(runs)} runs failed. The first: {failures[0][1]}")
    for failed, failure in failures:
        _log.warning(f"The run {f'in {failed.out}' if failed.out else f'of seed {failed.seed}'} failed: {failure}")
    return [run for run, _ in outcomes]


def _folders(agents: int) -> list[str]:
    return [f"agent{number}" for number in range(agents)] if agents > 1 else [""]

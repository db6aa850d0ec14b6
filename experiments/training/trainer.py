"""The public ways to train."""

import contextlib
import dataclasses
import math
import reprlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Self, SupportsFloat, Unpack

import jax

from oribi.agents import Agent
from oribi.errors import HostLost, OribiError, RunFailed, first_line
from oribi.experiments.settings.keywords import RunKeywords
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.signals import StopSignals, stop_for
from oribi.experiments.storage import changes
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.training.setup import set_up
from oribi.experiments.training.starting import start
from oribi.networks import Network
from oribi.runtime.acting.collector import EnvCall
from oribi.runtime.components import StopRequested
from oribi.runtime.serving.policy import Policy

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
            self._components.steering.check_effect(settings)
            validated = self._components.steering.set(settings)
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

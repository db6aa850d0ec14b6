"""Training from start to end: resuming, reports, evaluation, checkpoints and stopping."""

import contextlib
import dataclasses
import logging
import math
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self

import jax

from oribi.agents import Agent
from oribi.envs.batched import EnvOptions
from oribi.errors import OribiError, RunFailed
from oribi.experiments.evaluation import games as evaluation
from oribi.experiments.logs.display import Display
from oribi.experiments.logs.metrics_log import MetricsLog, read_reports
from oribi.experiments.logs.wandb_log import WandbLog
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage.loading import read_params
from oribi.experiments.storage.run_folder import RunFolder, locked
from oribi.experiments.training import summaries
from oribi.experiments.training.plan import make_plan
from oribi.experiments.training.saver import Saver
from oribi.experiments.training.signals import StopSignals, stop_for
from oribi.networks import Network
from oribi.runtime.acting.policy import Policy
from oribi.runtime.system import System

_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Run:
    policy: Policy
    steps: int
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)


def train(agent: Agent, env: Any, *, network: Network | None = None, **settings: Any) -> Run:
    """Trains `agent` on `env`: an id, "module:attribute", a class or a factory. docs/settings.md lists the settings."""
    with Trainer(agent, env, network=network, **settings) as trainer:
        try:
            for _ in trainer:
                pass
        except KeyboardInterrupt:
            if not hasattr(sys, "ps1"):  # At a prompt or in a notebook, an interrupt should not cost the policy.
                raise
    return Run(trainer.policy, trainer.steps, trainer.metrics)


class Trainer:
    """`train`, one report at a time. Iterate over it inside a `with` block; leaving the block saves."""

    def __init__(self, agent: Agent, env: Any, *, network: Network | None = None, **settings: Any) -> None:
        self.metrics: list[dict[str, Any]] = []
        self._resources = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._resources.close)
        self._signals = StopSignals()
        self._saver: Saver | None = None
        self._logs: list[MetricsLog | WandbLog] = []
        self._began: float | None = None
        self._seconds_before = 0.0
        self._resources.callback(self._signals.uninstall)
        self._signals.install()
        try:
            self._plan = make_plan(agent, env, network, RunSettings(**settings))
            self._settings, self._leads = self._plan.settings, self._plan.blueprint.hosts.rank == 0
            self._open()
        except BaseException:
            self._release()
            raise

    @property
    def steps(self) -> int:
        return self._system.steps

    @property
    def policy(self) -> Policy:
        """The policy as it is now. Later training does not change it."""
        params = jax.tree.map(lambda x: x.addressable_data(0), self._system.learner.state.params)
        return Policy(self._plan.blueprint.model, params, self._plan.record["env"], self._settings.seed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self._release.alive:
            raise OribiError("This Trainer is closed. Make a new one; with the same out, it resumes.")
        while not self._system.finished:
            try:
                with self._signals.deferred():
                    report = self._train_until_report()
            except (OribiError, jax.errors.JaxRuntimeError) as error:
                raise self._failure(error) from error.__cause__
            yield report

    def close(self) -> None:
        """Saves, and stops all threads and workers. The policy and the metrics stay available."""
        if not self._release.alive:
            return
        with self._signals.deferred(), contextlib.ExitStack() as afterwards:
            afterwards.callback(self._release)
            if self._began is None:
                return
            if self.steps > self._reported_step():
                with contextlib.suppress(RunFailed):  # A log that cannot be written must not cost the checkpoint.
                    self._report(alone=True)
            self._display.close()
            if self._saver:
                self._saver.save(self._system, self.metrics[-1] if self.metrics else self._measure(alone=True))
                self._saver.wait()
                self._display.say(f"Saved step {self.steps:,} in {self._settings.out}.")
            if self._settings.profile and self._leads:
                now = self._system.seconds()
                print(
                    summaries.describe_profile({role: now[role] - self._warm_up[role] for role in now}), file=sys.stderr
                )

    def _open(self) -> None:
        blueprint, settings = self._plan.blueprint, self._settings
        folder = RunFolder(settings.out) if settings.out else None
        resumed = None
        if folder:
            if self._leads:
                self._resources.enter_context(locked(folder.path, "trainer"))
            self._saver = Saver(folder.path, self._plan)
            self._resources.callback(self._saver.close)
            resumed = self._saver.resume()
        if resumed:
            self._system, progress = resumed
            self._seconds_before = progress["seconds"]
        else:
            params = read_params(RunFolder(settings.init_from), blueprint.model) if settings.init_from else None
            blueprint.learner.initialize(settings.seed, params)
            self._system = System(blueprint)
        self._resources.callback(self._system.close)
        self._display = Display(settings.steps, self.steps, settings.quiet or not self._leads)
        self._resources.callback(self._display.close)
        self._display.say(summaries.describe_plan(self._plan))
        if resumed:
            finished = "It is finished; raise steps to extend it." if self._system.finished else "Resuming."
            self._display.say(f"{settings.out} is at step {self.steps:,}. {finished}")
        if not self._system.finished:
            self._system.start()
        if folder:
            self.metrics = [report for report in read_reports(folder.path) if report["step"] <= self.steps]
        if self._leads and not self._system.finished:
            self._open_logs(folder)

    def _open_logs(self, folder: RunFolder | None) -> None:
        if folder:
            folder.write(self._plan.record)
            self._logs.append(self._resources.enter_context(contextlib.closing(MetricsLog(folder.path, self.metrics))))
        if project := self._settings.wandb_project:
            log = WandbLog(project, self._plan.record, folder.path if folder else None)
            self._logs.append(self._resources.enter_context(contextlib.closing(log)))

    def _train_until_report(self) -> dict[str, Any]:
        settings, system = self._settings, self._system
        if self._began is None:
            self._began = self._reported_at = time.monotonic()
            self._first_step, self._warm_up = self.steps, system.seconds()
        report_every = settings.report_every or max(1, min(settings.steps // 100, 10_000), settings.steps // 10_000)
        while True:
            before = self.steps
            verdict = system.advance(lambda: self._signals.received, bool(self._saver and self._saver.due))
            if verdict.signal:
                self._report_together()
                self.close()
                raise stop_for(verdict.signal)
            if before == self._first_step:  # The first round includes compiling.
                self._warm_up = system.seconds()
            self._display.advance(self.steps)
            if self.steps == before:
                continue
            every = settings.evaluate_every
            evaluate = every is not None and (system.finished or self.steps // every > before // every)
            if evaluate or verdict.save or system.finished or self.steps // report_every > before // report_every:
                report = self._report(**self._evaluate() if evaluate else {})
                if self._saver and (verdict.save or evaluate):
                    self._saver.save(system, report)
                if system.finished:
                    self._warn_of_nothing_seen()
                return report

    def _report_together(self) -> None:
        if self.steps > self._reported_step():
            self._report()

    def _reported_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def _measure(self, alone: bool) -> dict[str, Any]:
        now, began = time.monotonic(), self._began or 0.0
        rate = (self.steps - self._reported_step()) / max(now - self._reported_at, 1e-9)
        self._reported_at = now
        report = {"step": self.steps, "seconds": self._seconds_before + now - began, "steps_per_second": rate}
        return report | {name: x for name, x in self._system.take_metrics(alone).items() if math.isfinite(x)}

    def _report(self, alone: bool = False, **extra: float) -> dict[str, Any]:
        report = self._measure(alone) | extra
        self.metrics.append(report)
        self._display.report(report)
        for log in self._logs:
            log.write(report)
        return report

    def _evaluate(self) -> dict[str, Any]:
        blueprint, settings = self._plan.blueprint, self._settings
        if not self._leads:
            return {}
        options = evaluation.EvaluationSettings(episodes=settings.evaluation_episodes, seed=settings.seed)
        seeds = evaluation.evaluation_seeds(options.episodes, blueprint.source.backend, settings.seed, self.steps)
        try:
            with contextlib.closing(
                blueprint.source.open(seeds, blueprint.workers, EnvOptions(timeout=settings.env_timeout))
            ) as envs:
                result = evaluation.play(self.policy, envs, options, lambda: self._signals.received)
        except InterruptedError:
            return {}
        except OribiError as error:
            _log.warning(f"The evaluation at step {self.steps:,} failed, and training goes on. {error}")
            return {}
        return {"evaluation_return": result.mean}

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, OribiError):
            return RunFailed(str(error))
        if self._plan.blueprint.hosts.count == 1:
            return error
        self._began = None  # The state may hang on a collective that never finishes, so it is not saved.
        cause = str(error).partition("\n")[0][:300]
        return RunFailed(f"Lost touch with another host: {cause}. The same command resumes from the last checkpoint.")

    def _warn_of_nothing_seen(self) -> None:
        if not self._system.learner.updates:
            _log.warning("The run ended before its first update. Raise steps, or lower num_envs or replay_min_size.")
        for key in self._settings.info_keys:
            if not any(f"info/{key}" in report for report in self.metrics):
                _log.warning(f"info_keys names {key!r}, but no step's info had that key.")

"""The listener that evaluates during training."""

import contextlib
import logging
from collections.abc import Callable

from oribi.envs.batched import EnvOptions
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments.evaluation.games import evaluation_seeds, play
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.signals import Interrupted, StopSignals
from oribi.runtime.assembly import Components
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.reporting import Listener, Report
from oribi.runtime.serving.player import TrainedModel

_log = logging.getLogger("oribi")


class Evaluator(Listener):
    """Adds `evaluation_return` to a report every `evaluate_every` steps and at the end. Only rank 0 plays."""

    every: int

    def __init__(
        self,
        source: EnvSource,
        trained_model: Callable[[], TrainedModel],
        components: Components,
        layout: Layout,
        settings: RunSettings,
        signals: StopSignals,
    ) -> None:
        self.every = settings.evaluate_every or settings.steps
        self._source, self._trained_model = source, trained_model
        self._layout, self._settings, self._signals = layout, settings, signals
        self._last_step = components.progress.steps

    def on_report(self, report: Report, hosts: Hosts) -> None:
        step, previous, self._last_step = report["step"], self._last_step, report["step"]
        due = step // self.every > previous // self.every or step == self._settings.steps
        if not (due and self._layout.hosts.leads):
            return
        try:
            with self._signals.interruptible():
                report["evaluation_return"] = self._mean_return(step)
        except Interrupted:
            pass  # The next round sees the signal too, and saves.
        except OribiError as error:
            _log.warning(f"The evaluation at step {step:,} failed, and training goes on. {error}")

    def _mean_return(self, step: int) -> float:
        settings = EvaluationSettings(episodes=self._settings.evaluation_episodes, seed=self._settings.seed)
        seeds = evaluation_seeds(self._source, settings.episodes, settings.seed, step)
        envs = self._source.open(seeds, self._layout.workers, EnvOptions(timeout=self._settings.env_timeout))
        with contextlib.closing(envs):
            return play(self._trained_model(), envs, settings).mean

"""The listener that evaluates during training."""

import logging
from collections.abc import Callable

from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments.evaluation.arena import Arena, isolated_envs
from oribi.experiments.evaluation.games import Evaluation, info_means
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.signals import Interrupted, StopSignals
from oribi.runtime.acting.recipe import env_options
from oribi.runtime.components import Components
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.reporting import Listener, Report
from oribi.runtime.serving.player import TrainedModel

_log = logging.getLogger("oribi")


class Evaluator(Listener):
    """Adds to a report every `evaluate_every` steps and at the end. Only rank 0 plays, on envs that it keeps."""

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
        self._trained_model, self._signals = trained_model, signals
        self._leads, self._total_steps, self._last_step = layout.hosts.leads, settings.steps, components.progress.steps
        evaluation = EvaluationSettings(
            episodes=settings.evaluation_episodes, seed=settings.seed, info_keys=settings.info_keys
        )
        isolated = isolated_envs(layout.num_envs // source.width, layout.workers, len(source.tasks) or 1)
        self._arena = Arena(source, evaluation, env_options(settings), layout.workers, settings.num_envs, isolated)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        step, previous, self._last_step = report["step"], self._last_step, report["step"]
        self._arena.known_keys |= {name.removeprefix("info/") for name in report if name.startswith("info/")}
        due = step // self.every > previous // self.every or step == self._total_steps
        if not (due and self._leads):
            return
        try:
            with self._signals.interruptible():
                report |= _metrics(self._arena.play(self._trained_model(), step))
        except Interrupted:
            pass  # The next round sees the signal too, and saves.
        except OribiError as error:
            self._arena.close()
            _log.warning(f"The evaluation at step {step:,} failed, and training goes on. {error}")

    def close(self) -> None:
        self._arena.close()


def _metrics(evaluation: Evaluation, suffix: str = "") -> dict[str, float]:
    metrics = {f"evaluation_return{suffix}": evaluation.mean}
    if evaluation.capped:
        metrics[f"evaluation_capped{suffix}"] = evaluation.capped
    metrics |= {f"evaluation_info/{key}{suffix}": mean for key, mean in info_means(evaluation).items()}
    for task, own in evaluation.tasks.items():
        metrics |= _metrics(own, f"/{task}")
    return metrics

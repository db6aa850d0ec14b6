"""The listener that evaluates during training."""

import logging
import statistics
from collections.abc import Callable

from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments.evaluation.arena import Arena
from oribi.experiments.evaluation.games import Evaluation
from oribi.experiments.evaluation.settings import MAX_STEPS, EvaluationSettings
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
        self._trained_model, self._episodes, self._signals = trained_model, components.episodes, signals
        self._leads, self._total_steps, self._last_step = layout.hosts.leads, settings.steps, components.progress.steps
        games = EvaluationSettings(
            episodes=settings.evaluation_episodes, seed=settings.seed, info_keys=settings.info_keys
        )
        self._arena = Arena(source, games, env_options(settings), layout.workers, first_index=settings.num_envs)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        step, previous, self._last_step = report["step"], self._last_step, report["step"]
        due = step // self.every > previous // self.every or step == self._total_steps
        if not (due and self._leads):
            return
        # The cap is for envs that never end, and must not cut games as long as those of training.
        long_enough = 2 * int(max((game.length for game in self._episodes.recent), default=0))
        max_steps = long_enough if long_enough > MAX_STEPS else None
        try:
            with self._signals.interruptible():
                report |= _metrics(self._arena.play(self._trained_model(), step, max_steps=max_steps))
        except Interrupted:
            pass  # The next round sees the signal too, and saves.
        except OribiError as error:
            self._arena.close()
            _log.warning(f"The evaluation at step {step:,} failed, and training goes on. {error}")

    def close(self) -> None:
        self._arena.close()


def _metrics(games: Evaluation, suffix: str = "") -> dict[str, float]:
    metrics = {f"evaluation_return{suffix}": games.mean}
    metrics |= {
        f"evaluation_info/{key}{suffix}": statistics.fmean(values) for key, values in games.info.items() if values
    }
    for task, own in games.tasks.items():
        metrics |= _metrics(own, f"/{task}")
    return metrics

"""Methods whose trials keep their settings: a few are drawn at a time, and those that fall behind are pruned."""

from oribi.errors import OribiError
from oribi.experiments.search import study
from oribi.experiments.search.method import Method
from oribi.experiments.search.search_file import Values
from oribi.experiments.search.trials import Trial


class RandomSearch(Method):
    """Draws from anywhere in the ranges."""

    def resume(self, trials: list[Trial]) -> None:
        if len(trials) > self.search.settings.trials:
            raise OribiError(
                f"The search in {self.search.root} has drawn {len(trials)} trials already. "
                f"Set trials = {len(trials)} or more, or choose another out."
            )
        for trial in trials:
            if trial.state == "failed":  # The cause may have been the machine's.
                trial.state = "training"

    def begin_more(self, trials: list[Trial]) -> None:
        settings = self.search.settings
        for _ in range(min(settings.trials_at_once, settings.trials - len(trials))):
            trials.append(Trial(len(trials), self._draw(trials), self.search.seeds))

    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        for trial in trained:
            if self.search.settings.prune and trial.state == "training" and study.is_behind(self.search, trials, trial):
                trial.state = "pruned"

    def _draw(self, trials: list[Trial]) -> Values:
        return study.draw_at_random(self.search, trials)


class TpeSearch(RandomSearch):
    """Draws near the trials that did well."""

    def _draw(self, trials: list[Trial]) -> Values:
        return study.draw_near_the_best(self.search, trials)

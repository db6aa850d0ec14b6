"""The seam between the loop of a search and the way in which it chooses and ends its trials."""

import abc

from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.search.trials import Trial


class Method(abc.ABC):
    """It keeps no state: all that it decides follows from the trials, whose list it extends and changes in place."""

    compares_settings = True  # whether a trial's result can be put down to the values that it began with

    def __init__(self, search: Search) -> None:
        """Raises if the method does not suit the search."""
        self.search = search

    def resume(self, trials: list[Trial]) -> None:  # noqa: B027
        """Hears that the search starts again."""

    @abc.abstractmethod
    def begin_more(self, trials: list[Trial]) -> None:
        """Adds trials, now that none is training. If it adds none, the search is over."""

    @abc.abstractmethod
    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        """May end or add trials. Each of `trained` has just failed or ended a stage."""

    def settings_to_repeat(self, trial: Trial) -> Values:
        """With these beside the fixed ones, a new run trains as that trial did."""
        return trial.values

"""The table [search] of a search file."""

from typing import Annotated, Literal

import pydantic

from oribi.settings import Count, PositiveCount, Settings


class SearchSettings(Settings):
    """What stands under [search]."""

    method: Literal["tpe", "random", "population"] = "tpe"
    """tpe draws settings near those that did well, random draws anywhere, and population changes them in training."""
    trials: Annotated[PositiveCount, pydantic.Field(le=10_000)] = 20
    """Settings to try, or the members of a population."""
    metric: str = "episode_return"
    """The key of metrics.jsonl whose latest value is a run's score."""
    minimize: bool = False
    """Take a lower score for a better one."""
    stages: Annotated[PositiveCount, pydantic.Field(le=1_000)] = 5
    """Equal parts of a run. Trials are compared after each."""
    prune: bool = True
    """Stop a trial that is behind the median of the finished ones. It does not apply to a population."""
    trials_at_once: PositiveCount = 4
    """Trials that are drawn together, and whose runs train side by side. It does not apply to a population."""
    factor: Annotated[float, pydantic.Field(gt=1)] = 1.2
    """By how much a population multiplies or divides a setting that has a logarithmic range."""
    fresh_seeds: Annotated[Count, pydantic.Field(le=10_000)] = 3
    """New seeds on which the winner is trained again, for its reported score."""
    seed: Count = 0
    """Seed of the search's own draws."""

    @classmethod
    def _title(cls) -> str:
        return "[search]"


MAY_CHANGE = ("trials", "trials_at_once", "fresh_seeds")  # when a search is resumed

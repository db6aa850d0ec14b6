"""The table [vary] of a search file: for each setting, a range or a list of choices."""

from typing import Any, Self

import pydantic

from oribi.errors import OribiError
from oribi.experiments.settings.groups import Setting
from oribi.settings import Settings

_EXAMPLE = "{ low = 1e-4, high = 1e-2, log = true }"


class Range(Settings):
    """Numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False

    @pydantic.model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low should be below high")
        if self.log and self.low <= 0:
            raise ValueError("with log = true, low should be above 0")
        return self

    @classmethod
    def _title(cls) -> str:
        return "its range"


class WholeRange(Range):
    """For a setting that counts."""

    low: int
    high: int


Variation = Range | list[Any]


def read_variation(name: str, entry: Any, setting: Setting) -> Variation:
    """What stands after that setting's name."""
    if entry and isinstance(entry, list):
        return entry
    if not isinstance(entry, dict):
        raise OribiError(f"{name} stands under [vary], so it takes a list or a range, such as {_EXAMPLE}.")
    if not setting.takes(float, int):
        raise OribiError(f"{name} is not a number, so it has no range. List its values in square brackets.")
    try:
        return (Range if setting.takes(float) else WholeRange)(**entry)
    except OribiError as error:
        raise OribiError(f"{name}: {error}") from None


def extremes(variation: Variation) -> list[Any]:
    """If these values are valid for a setting, all are."""
    return [variation.low, variation.high] if isinstance(variation, Range) else variation

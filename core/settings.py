"""Settings and schedules.

Agents, networks and runs are configured by subclasses of `Settings`, which are frozen pydantic models whose errors
name the remedy. Each remembers which values the user gave, so that a preset or a stored run can fill in the others.
An agent's float setting may be a `Schedule` in place of a number.
"""

import contextlib
import contextvars
import dataclasses
import itertools
import json
import numbers
import reprlib
import typing
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
import pydantic

from oribi.errors import OribiError, suggestion

ReadWatcher = Callable[[type["Settings"], str, Any], None]
_read_watcher = contextvars.ContextVar[ReadWatcher | None]("read_watcher", default=None)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def _read_count(value: Any) -> Any:
    """Lets a count be written as 1e6, and refuses true for 1."""
    if isinstance(value, bool):
        raise ValueError("Input should be a whole number")
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, pydantic.Field(ge=0), pydantic.BeforeValidator(_read_count)]
PositiveCount = Annotated[int, pydantic.Field(ge=1, lt=2**62), pydantic.BeforeValidator(_read_count)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclasses.dataclass(frozen=True)
class DefaultAtMost:
    """Marks a setting whose default or preset value is lowered to another setting's, so that the two never clash."""

    limit: str


class Settings(pydantic.BaseModel):
    """A group of settings. Each annotated attribute is one, and the string below it is its help text."""

    model_config: ClassVar = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def __init__(self, **settings: Any) -> None:
        for name in settings:
            if name not in type(self).model_fields:
                raise OribiError(f"{self._title()} has no setting {name!r}.{self._hint(name)}")
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise OribiError(_explain(self._title(), error, settings)) from None

    if not TYPE_CHECKING:  # A type checker would take it to mean that every attribute exists.

        def __getattribute__(self, name: str) -> Any:
            value = object.__getattribute__(self, name)
            if watcher := _read_watcher.get():
                watcher(type(self), name, value)
            return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise OribiError(f"Settings are frozen. Use .replace({name}=...) for a changed copy.")

    def __repr_args__(self) -> Any:
        # Defaults are left out because a preset may still replace them.
        return given_values(self).items()

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed.

        Args:
            **changes: the new values, by name. They are validated as in the constructor.
        """
        return type(self)(**given_values(self) | changes)

    @classmethod
    def _title(cls) -> str:
        """The name of this group in error messages."""
        return cls.__name__

    @classmethod
    def _hint(cls, name: str) -> str:
        """Advice for someone who gave `name`, which is not a setting of this group."""
        return suggestion(name, cls.model_fields) or f" It has: {', '.join(cls.model_fields)}."


_Group = TypeVar("_Group", bound=Settings)


@contextlib.contextmanager
def watching_reads(watcher: ReadWatcher) -> Iterator[None]:
    """Calls `watcher` with the class, the name and the value whenever this thread reads an attribute of settings."""
    token = _read_watcher.set(watcher)
    try:
        yield
    finally:
        _read_watcher.reset(token)


def given_values(settings: Settings) -> dict[str, Any]:
    """The settings that were passed to the constructor, without those that were left at their defaults."""
    return {name: value for name, value in settings if name in settings.model_fields_set}


def fill_in(settings: _Group, fallback: dict[str, Any]) -> _Group:
    """A copy of `settings` in which the values that were not given come from `fallback`, where it has them."""
    kind, given = type(settings), given_values(settings)
    values = {name: value for name, value in fallback.items() if name in kind.model_fields} | given
    filled = kind(**values)
    for name, field in kind.model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, DefaultAtMost) and name not in given and getattr(filled, name) is not None:
                filled = filled.replace(**{name: min(getattr(filled, name), getattr(filled, mark.limit))})
    return filled


def _explain(title: str, error: pydantic.ValidationError, given: dict[str, Any]) -> str:
    """Pydantic's error as one sentence, with one reason for each invalid setting."""
    reasons: dict[str, str] = {}
    for fault in error.errors():
        name = str(fault["loc"][0]) if fault["loc"] else ""
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if name in given:
            reason = f"{name}={_SHORT.repr(given[name])} is not valid: {reason}"
        elif name:
            reason = f"{name}: {reason}"
        reasons.setdefault(name, reason)  # A union reports once for each member, and the first says enough.
    return f"{title}: {'; '.join(reasons.values())}."


_FORM = "a schedule is a list of (step, value) pairs, such as [(0, 0.02), (1e6, 0.0)], or 0:0.02,1e6:0 in a flag"


class Schedule(tuple[tuple[int, float], ...]):
    """A piecewise linear schedule, as (step, value) pairs. It is constant before the first and after the last."""

    def at(self, step: int) -> float:
        """The schedule's value at a step."""
        steps, values = zip(*self, strict=True)
        return float(np.interp(step, steps, values))


def is_float_setting(annotation: Any) -> bool:
    """Whether a setting's annotation is `float` or `float | None`, with or without limits."""
    if typing.get_origin(annotation) is typing.Annotated:
        return is_float_setting(typing.get_args(annotation)[0])
    options = [option for option in typing.get_args(annotation) if option is not type(None)]
    is_optional = len(options) == 1 and type(None) in typing.get_args(annotation)
    return annotation is float or (is_optional and is_float_setting(options[0]))


def read_float_or_schedule(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Parses a float setting into a number or a `Schedule`, and checks each number with `validate`.

    A schedule comes as pairs, or as text in JSON or in the form 0:0.02,1e6:0.
    """
    pairs = _pairs_in(value) if isinstance(value, str) else value
    if callable(pairs) or isinstance(pairs, dict | bool):
        raise ValueError(f"it should be a number or a schedule, and {_FORM}")
    if not (isinstance(pairs, list | tuple) or np.ndim(pairs) > 1):
        return validate(value)
    try:
        points = [(float(step), number) for step, number in pairs if not isinstance(step, bool)]
    except (TypeError, ValueError, OverflowError):
        raise ValueError(_FORM) from None
    if not points or len(points) < len(pairs) or any(isinstance(pair, str) for pair in pairs):
        raise ValueError(_FORM)
    steps = [step for step, _ in points]
    whole = all(0 <= step < 2**62 and step.is_integer() for step in steps)
    if not whole or any(later <= earlier for earlier, later in itertools.pairwise(steps)):
        raise ValueError("a schedule's steps must be whole numbers from 0, in rising order")
    schedule = Schedule((int(step), validate(number)) for step, number in points)
    if not all(isinstance(number, numbers.Real) for _, number in schedule):
        raise ValueError("each value of a schedule must be a number")
    return schedule


def _pairs_in(text: str) -> Any:
    """The pairs of a schedule that is written as text. Any other text is returned as it is."""
    if text.lstrip().startswith("["):
        try:
            return json.loads(text.replace("(", "[").replace(")", "]"))
        except (ValueError, RecursionError):
            raise ValueError(_FORM) from None
    return [pair.split(":") for pair in text.replace(",", " ").split()] if ":" in text else text

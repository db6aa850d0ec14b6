"""Float settings that change over a run."""

import itertools
import json
import numbers
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

_FORM = "a schedule is a list of (step, value) pairs, such as [(0, 0.02), (1e6, 0.0)], or 0:0.02,1e6:0 in a flag"


class Schedule(tuple[tuple[int, float], ...]):
    """(step, value) pairs, joined by straight lines. Before the first and after the last, it stays level."""

    def at(self, step: int) -> float:
        """The value at that step."""
        steps, values = zip(*self, strict=True)
        return float(np.interp(step, steps, values))


def is_float_setting(annotation: Any) -> bool:
    """Whether it is float, with or without limits and None."""
    if typing.get_origin(annotation) is typing.Annotated:
        return is_float_setting(typing.get_args(annotation)[0])
    options = [option for option in typing.get_args(annotation) if option is not type(None)]
    is_optional = len(options) == 1 and type(None) in typing.get_args(annotation)
    return annotation is float or (is_optional and is_float_setting(options[0]))


def read_float_or_schedule(value: Any, validate: Callable[[Any], Any]) -> Any:
    """`validate` checks one number. A schedule comes as pairs, or as text in JSON or in the form 0:0.02,1e6:0."""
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
    if text.lstrip().startswith("["):
        try:
            return json.loads(text.replace("(", "[").replace(")", "]"))
        except (ValueError, RecursionError):
            raise ValueError(_FORM) from None
    return [pair.split(":") for pair in text.replace(",", " ").split()] if ":" in text else text

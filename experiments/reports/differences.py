"""The settings in which the methods on a task differ, and who chose them."""

from typing import NamedTuple

from oribi.experiments.reports.results import Result
from oribi.experiments.reports.text import readable, show_value


class Choice(NamedTuple):
    """One method's value of a setting."""

    value: str
    source: str  # user, preset, or unknown for a run that did not record it


def differing_settings(rivals: list[Result]) -> dict[str, dict[str, Choice]]:
    """By setting and then by method. A setting that only some algorithms have counts too, if the user gave it."""
    by_setting: dict[str, dict[str, Choice]] = {}
    for result in rivals:
        for name, choice in _choices(result).items():
            by_setting.setdefault(readable(name), {})[result.method] = choice
    methods = {result.method for result in rivals}
    return {
        name: choices
        for name, choices in sorted(by_setting.items())
        if len({choice.value for choice in choices.values()}) > 1
        or (len(choices) < len(methods) and any(choice.source == "user" for choice in choices.values()))
    }


def _choices(result: Result) -> dict[str, Choice]:
    runs = [curve.run for curve in result.curves]
    recorded = [run.given for run in runs if run.given is not None]
    settings = [run.settings | run.circumstances for run in runs]
    choices = {}
    for name in settings[0]:
        values = dict.fromkeys(show_value(own[name]) for own in settings)
        source = "user" if any(name in given for given in recorded) else "preset"
        choices[name] = Choice(" or ".join(values), source if recorded else "unknown")
    return choices

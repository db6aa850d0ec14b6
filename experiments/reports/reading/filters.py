"""Choosing runs by conditions such as `env=Pong*` or `learning_rate=1e-3`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from oribi.errors import OribiError, suggestion
from oribi.experiments.reports.reading.runs import StoredRun
from oribi.experiments.reports.text import Notes, readable, show_some, show_value


class _Condition(NamedTuple):
    name: str
    pattern: str

    def holds_for(self, run: StoredRun) -> bool:
        facts = _facts(run)
        return self.name in facts and _matches(facts[self.name], self.pattern)


def select(runs: list[StoredRun], only: Sequence[str], exclude: Sequence[str], notes: Notes) -> list[StoredRun]:
    """The runs that meet no condition of `exclude` and, for each name in `only`, one of its conditions."""
    wanted, unwanted = ([_condition(text, runs, notes) for text in texts] for texts in (only, exclude))
    wanted_names = {condition.name for condition in wanted}
    chosen = [
        run
        for run in runs
        if {condition.name for condition in wanted if condition.holds_for(run)} == wanted_names
        and not any(condition.holds_for(run) for condition in unwanted)
    ]
    if not chosen:
        raise OribiError(f"The filters leave none of the {len(runs):,} run(s).")
    return chosen


def _condition(text: str, runs: list[StoredRun], notes: Notes) -> _Condition:
    spelling, equals, pattern = readable(text).partition("=")
    if not equals:
        raise OribiError(f"The filter {text!r} is not NAME=VALUE, as in env=Pong* or memory=gru.")
    condition = _Condition(spelling.strip().replace("-", "_"), pattern.strip())
    facts = [_facts(run) for run in runs]
    values = {show_value(known[condition.name]) for known in facts if condition.name in known}
    if not values:
        hint = suggestion(condition.name, {name for known in facts for name in known})
        raise OribiError(f"No run has a setting {condition.name} to filter by.{hint}")
    if not any(map(condition.holds_for, runs)):
        notes.add(f"No run has {text}. They have {show_some(sorted(values), 8)}.")
    return condition


def _facts(run: StoredRun) -> dict[str, Any]:
    task = run.task
    names = {"env": task.env, "backend": task.backend, "atari_protocol": task.protocol or None}
    return run.settings | run.circumstances | names | {"agent": run.algorithm, "seed": run.seed}


def _matches(value: Any, pattern: str) -> bool:
    """Numbers match by value. Text matches in any case, with * for anything."""
    try:
        if type(value) in (int, float):
            return value == float(pattern)
    except ValueError:
        pass  # It may hold a star.
    expression = ".*".join(map(re.escape, pattern.split("*")))
    spellings = ("none", "null") if value is None else (show_value(value),)
    return any(re.fullmatch(expression, spelling, re.IGNORECASE) for spelling in spellings)

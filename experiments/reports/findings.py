"""The settings in which the methods on a task differ, and who chose them.

Reasons why results that stand side by side may not compare.

From folders and the user's choices to all that a report says.
"""

import collections
import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import pydantic

from oribi.errors import OribiError
from oribi.experiments.reports.aggregates import (
    Improvement,
    Pool,
    Published,
    compare_pairs,
    is_score,
    make_pools,
    match_baselines,
)
from oribi.experiments.reports.curves import (
    COLUMN_OF_THE_LOG,
    TRAINING_RETURN,
    USUAL_WINDOW,
    Curve,
    find_runs,
    read_curves,
)
from oribi.experiments.reports.published import read_baselines
from oribi.experiments.reports.results import Result, by_task, make_results, relabel
from oribi.experiments.reports.runs import select
from oribi.experiments.reports.text import Notes, readable, show_some, show_value
from oribi.settings import PositiveCount, Settings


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


Fact = tuple[str, str | None, Path]  # what should be the same everywhere, its value if known, and the run that has it
_HASH_DIGITS = 12


def note_cautions(results: list[Result], window: int | None, notes: Notes) -> None:
    """`window` is the user's, if they chose one."""
    curves = [curve for result in results for curve in result.curves]
    _note_disagreements(_code_facts(results), notes)
    if diverged := list({curve.run.folder: None for curve in curves if curve.run.diverged}):
        notes.add(f"{len(diverged)} run(s) diverged, and count with their last score: {show_some(diverged)}.")
    if capped := [curve.run.folder for curve in curves if curve.evaluation and curve.evaluation.capped]:
        notes.add(f"Episodes were stopped at max_steps in the evaluations of {show_some(capped)}.")
    if broken := list({curve.run.folder: None for curve in curves if curve.run.history}):
        notes.add(
            f"{len(broken)} run(s) were steered, or changed their steps or learning rate on resuming, and are not "
            f"pooled with seeds that ran straight through: {show_some(broken)}."
        )
    _note_missing_logs(curves, window, notes)
    _note_confounds(results, notes)


def _code_facts(results: list[Result]) -> Iterable[Fact]:
    for result in results:
        for curve in result.curves:
            run = curve.run
            owners = {"agent": run.algorithm, "network": result.method, "env": result.title}
            for start in run.starts:
                for library, version in start.versions.items():
                    yield f"The version of {library}", version, run.folder
                for part, digest in start.code.items():
                    subject = f"The {part} code of {owners.get(part.partition(' ')[0], result.method)}"
                    yield subject, digest and digest[:_HASH_DIGITS], run.folder


def _note_disagreements(facts: Iterable[Fact], notes: Notes) -> None:
    found: dict[str, dict[str, dict[Path, None]]] = collections.defaultdict(dict)
    for subject, value, folder in facts:
        if value:
            found[subject].setdefault(value, {})[folder] = None
    for subject, by_value in found.items():
        if len(by_value) > 1:
            places = [f"{value} in {show_some(folders, 1)}" for value, folders in by_value.items()]
            notes.add(f"{subject} differs between runs or their starts: {show_some(places, 4)}.")


def _note_missing_logs(curves: list[Curve], window: int | None, notes: Notes) -> None:
    without = [curve.run.folder for curve in curves if not curve.from_log]
    if without and (window is not None or len(without) < len(curves)):
        notes.add(
            f"{len(without)} run(s) have no usable episode log, so their points are means of the last "
            f"{USUAL_WINDOW} episodes to end, at about the steps of those episodes: {show_some(without)}."
        )


def _note_confounds(results: list[Result], notes: Notes) -> None:
    """Variants of one algorithm look like an ablation, which they are not if the preset has changed more."""
    confounded: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for rivals in by_task(results).values():
        variants = collections.defaultdict(list)
        for result in rivals:
            variants[result.curves[0].run.algorithm].append(result)
        for algorithm, own in variants.items():
            names = [
                name
                for name, choices in differing_settings(own).items()
                if all(choice.source == "preset" for choice in choices.values())
            ]
            if names:
                confounded[algorithm, ", ".join(names)].append(own[0].title)
    for (algorithm, listed), titles in confounded.items():
        notes.add(
            f"On {show_some(titles)}, the variants of {algorithm} also differ in {listed}, which the preset chose. "
            "Set them, or write hold_preset = true in the sweep."
        )


class Request(Settings):
    """What the user asks of a report. `oribi.report` explains each field."""

    folders: Annotated[tuple[Path, ...], pydantic.Field(min_length=1)]
    out: Path | None = None
    metric: str = TRAINING_RETURN
    window: Annotated[PositiveCount, pydantic.Field(le=10**12)] | None = None
    baselines: tuple[str | Path, ...] = ()
    labels: dict[str, str] = pydantic.Field(default_factory=dict)
    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def _title(cls) -> str:
        return "The report"


@dataclasses.dataclass(frozen=True)
class Findings:
    """What the files of a report are made from."""

    metric: str
    window: int | None  # the user's, if they chose one
    results: list[Result]
    published: list[Published]
    pools: list[Pool]
    improvements: list[Improvement]
    notes: list[str]


def gather(request: Request) -> Findings:
    """Reads the runs and compares them."""
    metric, window, notes = readable(request.metric), request.window, Notes()
    if request.window and metric not in COLUMN_OF_THE_LOG:
        raise OribiError(f"A window applies to {' and '.join(COLUMN_OF_THE_LOG)}, and not to {metric}.")
    if request.baselines and not is_score(metric):
        raise OribiError(f"Baselines are returns, so they cannot stand beside {metric}.")
    baselines = {str(name): read_baselines(str(name)) for name in request.baselines}

    runs = find_runs([Path(os.path.expanduser(folder)) for folder in request.folders], notes)
    runs = select(runs, request.only, request.exclude, notes)
    results = relabel(make_results(read_curves(runs, metric, window, notes), notes), request.labels)
    note_cautions(results, request.window, notes)

    published = [one for name, found in baselines.items() for one in match_baselines(name, found, results, notes)]
    if len({(one.task, one.label) for one in published}) < len(published):
        raise OribiError("Two baseline files have scores for the same agent on the same env. Rename one agent.")
    pools = make_pools(results, published, notes) if is_score(metric) else []
    improvements = compare_pairs(results, notes) if is_score(metric) else []
    return Findings(metric, window, results, published, pools, improvements, notes.lines)

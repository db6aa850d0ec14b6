"""Reasons why results that stand side by side may not compare."""

import collections
from collections.abc import Iterable
from pathlib import Path

from oribi.experiments.reports.differences import differing_settings
from oribi.experiments.reports.reading.curves import Curve
from oribi.experiments.reports.reading.episodes import USUAL_WINDOW
from oribi.experiments.reports.results import Result, by_task
from oribi.experiments.reports.text import Notes, show_some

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

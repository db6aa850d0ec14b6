"""Trials, and search.json, from which a search resumes."""

import dataclasses
import itertools
import json
import os
from pathlib import Path
from typing import Any, Literal

import pydantic

from oribi.errors import OribiError, first_line
from oribi.experiments.search.ranges import Range
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.storage.run_folder import replacing
from oribi.experiments.terminal import say

TRIALS_FILE, TRIALS_FOLDER, WINNER_FOLDER = "search.json", "trials", "winner"
_FORMAT = 1
_OF_SCORING = {"search.metric", "search.minimize"}  # No run depends on these.


@dataclasses.dataclass
class Trial:
    """One choice of the varied settings, with a run for each of its seeds. The fields belong to the stored format."""

    number: int
    values: Values  # those that its runs began with
    seeds: list[int]
    state: Literal["training", "finished", "pruned", "replaced", "failed"] = "training"
    scores: list[float] = dataclasses.field(default_factory=list)  # after each stage, as the mean over its seeds
    step: int = 0  # where its last stage ended
    changes: list[tuple[int, Values]] = dataclasses.field(default_factory=list)  # each step, and the values from there
    parent: int | None = None  # the trial whose runs it has copied

    @property
    def latest_values(self) -> Values:
        """The values that the trial trains with now."""
        return self.changes[-1][1] if self.changes else self.values


def folder_of(search: Search, number: int) -> Path:
    """Where that trial's runs lie."""
    return search.root / TRIALS_FOLDER / str(number)


def merit(search: Search, trial: Trial) -> tuple[int, float]:
    """Higher is better: a trial that has come further, and then one with a better score."""
    score = trial.scores[-1] if trial.scores else 0.0
    return len(trial.scores), -score if search.settings.minimize else score


def save_trials(search: Search, trials: list[Trial]) -> None:
    """Replaces search.json."""
    record = {"format": _FORMAT, "definition": search.definition(), "trials": list(map(dataclasses.asdict, trials))}
    with replacing(search.root / TRIALS_FILE) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def load_trials(search: Search) -> list[Trial]:
    """The stored trials to go on from. Until one has a score there are none, and the search file may change."""
    trials, changed = _read_record(search)
    if not any(trial.scores for trial in trials):
        return []
    if changed:
        raise OribiError(
            f"{search.root} holds a search with other {', '.join(changed)}. "
            "To resume it, use the file as it was. For a new search, choose another out."
        )
    for number, trial in enumerate(trials):
        if not _could_be_drawn(search, trial, number):
            raise OribiError(
                f"{search.root / TRIALS_FILE} is damaged: trial {number} is not one of this search. Choose another out."
            )
    return trials


def set_outdated_runs_aside(search: Search) -> None:
    """Renames the runs that an earlier search file began, because they would resume with its settings."""
    folder, (_, changed) = search.root / TRIALS_FOLDER, _read_record(search)
    names = (folder.with_name(f"{TRIALS_FOLDER}.earlier-{number}") for number in itertools.count(1))
    if folder.exists() and set(changed) - _OF_SCORING:
        earlier = folder.rename(next(name for name in names if not os.path.lexists(name)))
        say(f"The file has changed, so the search begins anew. Its runs so far are kept in {earlier}.")


def _read_record(search: Search) -> tuple[list[Trial], list[str]]:
    """The trials in search.json, and the entries of the search file that have changed since it was written."""
    path = search.root / TRIALS_FILE
    if not path.exists():
        return [], []
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _FORMAT:
            raise OribiError(f"{path} is in format {record['format']}, and this Oribi reads {_FORMAT}. Upgrade it.")
        trials, before = pydantic.TypeAdapter(list[Trial]).validate_python(record["trials"]), dict(record["definition"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise OribiError(f"{path} is damaged or not Oribi's: {first_line(error)}. Choose another out.") from None
    now = search.definition()
    return trials, [name for name in before | now if before.get(name) != now.get(name)]


def _could_be_drawn(search: Search, trial: Trial, number: int) -> bool:
    """Whether a stored trial stays within the search file. Its values become flags, and its numbers become paths."""

    def is_allowed(name: str, value: Any, is_first: bool) -> bool:
        if not isinstance(variation := search.varied[name], Range):
            return is_first and value in variation
        return type(value) in (int, float) and (not is_first or variation.low <= value <= variation.high)

    tables = [trial.values, *(values for _, values in trial.changes)]
    is_a_population, stages = search.settings.method == "population", search.settings.stages
    return (
        trial.number == number
        and (trial.parent is None or 0 <= trial.parent < number)
        and (is_a_population or (trial.parent is None and not trial.changes))
        and trial.seeds in ([[seed] for seed in search.seeds] if is_a_population else [search.seeds])
        and (len(trial.scores) == stages if trial.state == "finished" else len(trial.scores) < stages)
        and all(table.keys() == search.varied.keys() for table in tables)
        and all(is_allowed(name, value, table is tables[0]) for table in tables for name, value in table.items())
    )

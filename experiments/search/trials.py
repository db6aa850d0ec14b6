"""Trials, and search.json, from which a search resumes."""

import dataclasses
import json
from pathlib import Path
from typing import Literal

from oribi.errors import OribiError, first_line
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.storage.run_folder import replacing

TRIALS_FILE = "search.json"
_FORMAT = 1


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
        """Those that it trains with now."""
        return self.changes[-1][1] if self.changes else self.values


def folder_of(search: Search, number: int) -> Path:
    """Where that trial's runs lie."""
    return search.root / "trials" / str(number)


def merit(search: Search, trial: Trial) -> tuple[int, float]:
    """Higher is better: a trial that has come further, and then one with a better score."""
    score = trial.scores[-1] if trial.scores else 0.0
    return len(trial.scores), -score if search.settings.minimize else score


def save_trials(search: Search, trials: list[Trial]) -> None:
    """Replaces the record."""
    record = {"format": _FORMAT, "definition": search.definition(), "trials": list(map(dataclasses.asdict, trials))}
    with replacing(search.root / TRIALS_FILE) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def load_trials(search: Search) -> list[Trial]:
    """Those to go on from. Until one has a score, the search file may change in any way."""
    path = search.root / TRIALS_FILE
    if not path.exists():
        return []
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _FORMAT:
            raise OribiError(f"{path} is in format {record['format']}, and this Oribi reads {_FORMAT}. Upgrade it.")
        trials, before = [Trial(**trial) for trial in record["trials"]], dict(record["definition"])
    except (ValueError, LookupError, TypeError) as error:
        raise OribiError(f"{path} is damaged or not Oribi's: {first_line(error)}. Choose another out.") from None
    if not any(trial.scores for trial in trials):
        return []
    now = search.definition()
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise OribiError(
            f"{search.root} holds a search with other {', '.join(changed)}. "
            "To resume it, use the file as it was. For a new search, choose another out."
        )
    return trials

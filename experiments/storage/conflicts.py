"""Whether a stored run can go on under the settings that are wanted now."""

import json
import math
from pathlib import Path
from typing import Any

from oribi.errors import OribiError
from oribi.experiments.settings.owners import flatten
from oribi.experiments.settings.run import FIXED_FOR_A_RUN
from oribi.experiments.storage.env_identity import env_differences, has_this_python
from oribi.experiments.storage.record import Record
from oribi.experiments.storage.recording.env_arguments import UNSTORABLE
from oribi.experiments.storage.recording.provenance import library_versions
from oribi.experiments.storage.saving.checkpoints import Checkpoints

_MOST_CHARACTERS, _MOST_LINES = 120, 12
_FIRST_WEIGHTS = ("init_from", "init_checkpoint", "init_partial")


def continued_record(stored: Record, wanted: Record, folder: Path) -> Record:
    """The record with which a stored run goes on, with its earlier starts and the source of its first weights."""
    refuse_conflicts(stored, wanted, folder)
    run = wanted.run
    if Checkpoints(folder).steps():  # Without one, the run begins again from the weights that it is given now.
        first = {name: stored.run[name] for name in _FIRST_WEIGHTS if name in stored.run}
        if run["init_from"] and (changed := [name for name in first if not _same(first[name], run[name])]):
            raise OribiError(
                f"{folder} has begun already, with {changed[0]}={_short(first[changed[0]])}, so it cannot start from "
                "other weights. Leave out init_from to resume it, or choose another out."
            )
        run = run | first | {name: stored.run[name] for name in stored.run.keys() & {"init_digest"}}
    return wanted.model_copy(update={"starts": stored.starts, "run": run})


def refuse_conflicts(stored: Record, wanted: Record, folder: Path) -> None:
    """Raises if the run cannot go on, and shows why. A run that diverged may lower its learning rate."""
    before, now = _decisive(stored, stored, wanted), _decisive(wanted, stored, wanted)
    # A setting that only one of them has is newer or older than the run, and has no value to disagree with.
    changed = [name for name in before if name in now and not _same(before[name], now[name])]
    if "learning_rate" in changed and _may_lower(before["learning_rate"], now["learning_rate"], folder):
        changed.remove("learning_rate")
    differences = [f"{name}: {_short(before[name])} there, {_short(now[name])} here" for name in changed]
    differences = env_differences(stored, wanted) + differences
    if not differences and _spaces(stored) != _spaces(wanted):
        differences = ["the env's spaces have changed"]
    if len(differences) > _MOST_LINES:
        differences[_MOST_LINES:] = [f"and {len(differences) - _MOST_LINES} more"]
    if differences:
        raise OribiError(
            f"{folder} holds a run with other settings:\n  " + "\n  ".join(differences) + "\n"
            "To resume it, use its settings. For a new run choose another out, with init_from to keep its weights."
        )


def _decisive(record: Record, stored: Record, wanted: Record) -> dict[str, Any]:
    run = {"algorithm": record.algorithm} | {name: record.run[name] for name in FIXED_FOR_A_RUN}
    agent = record.agent if stored.algorithm == wanted.algorithm else {}
    settings = flatten({"agent": agent, "network": record.network, "run": run}, wanted.agent)
    # The digest of an object, such as an initialiser, follows the insides of the libraries that it comes from.
    versions = stored.starts[-1].versions
    is_comparable = has_this_python(stored) and library_versions().items() <= versions.items()
    return settings if is_comparable and stored.format_version > 1 else _without_digests(settings)


def _without_digests(value: Any) -> Any:
    if isinstance(value, dict):
        return {UNSTORABLE: None} if UNSTORABLE in value else {key: _without_digests(x) for key, x in value.items()}
    return list(map(_without_digests, value)) if isinstance(value, list) else value


def _spaces(record: Record) -> dict[str, Any]:
    """Where the mask was found serves only messages, and older records lack it."""
    return {name: value for name, value in record.spaces.items() if name != "mask_origin"}


def _may_lower(before: Any, now: Any, folder: Path) -> bool:
    return _highest(now) < _highest(before) and Checkpoints(folder).has_diverged()


def _highest(rate: Any) -> float:
    """Of a number or a schedule. Anything else is lower and higher than nothing."""
    try:
        return max(float(value) for _, value in rate) if isinstance(rate, list) else float(rate)
    except (TypeError, ValueError):
        return math.nan


def _same(first: Any, second: Any) -> bool:
    """As JSON too, because NaN does not equal itself."""
    return first == second or json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."

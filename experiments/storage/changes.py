"""changes.jsonl: what `trainer.set` and `trainer.call_envs` did to a run, a line for each."""

import json
from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.errors import OribiError
from oribi.experiments.storage.recording.env_arguments import decode_argument, encode_argument
from oribi.experiments.storage.run_folder import CHANGES_FILE, append, parse_report
from oribi.runtime.acting.collector import EnvCall


def add_settings(run: Path, step: int, settings: dict[str, Any]) -> None:
    """Notes that settings took those values."""
    append(run / CHANGES_FILE, json.dumps({"step": step, "settings": settings}) + "\n")


def add_call(run: Path, step: int, call: EnvCall) -> None:
    """Notes that a method of the envs was called."""
    encoded = {"args": encode_argument(call.args), "kwargs": encode_argument(call.kwargs)}
    stored = {name: argument["value"] for name, argument in encoded.items() if argument}
    append(run / CHANGES_FILE, json.dumps({"step": step, "call": call.name, **stored}) + "\n")


def read_changes(run: Path, last_step: float) -> list[dict[str, Any]]:
    """Those up to that step, oldest first."""
    if not (run / CHANGES_FILE).is_file():
        return []
    with (run / CHANGES_FILE).open("rb") as lines:
        return [change for change in map(parse_report, lines) if change and change["step"] <= last_step]


def changed_settings(changes: list[dict[str, Any]], kind: type[Agent]) -> dict[str, Any]:
    """The latest value of each setting of such an agent that was changed."""
    tables = [change["settings"] for change in changes if isinstance(change.get("settings"), dict)]
    return {name: value for table in tables for name, value in table.items() if name in kind.model_fields}


def calls_to_repeat(changes: list[dict[str, Any]]) -> tuple[list[EnvCall], set[str]]:
    """The stored calls in their order, and the methods whose latest call cannot be repeated from what is stored."""
    calls, unrepeatable = [], set()
    for change in changes:
        if isinstance(name := change.get("call"), str):
            try:
                calls.append(_call_in(change))
                unrepeatable.discard(name)
            except (OribiError, KeyError, TypeError, ValueError):
                unrepeatable.add(name)
    return calls, unrepeatable


def _call_in(change: dict[str, Any]) -> EnvCall:
    if not change["call"].isidentifier() or change["call"].startswith("_"):  # The folder may come from anyone.
        raise ValueError
    args, kwargs = (decode_argument(name, change[name]) for name in ("args", "kwargs"))
    return EnvCall(change["call"], tuple(args), dict(kwargs))

"""Settings as users type them, in flags and TOML files. Values stay as typed, for the settings to validate."""

import json
import tomllib
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pydantic.fields import FieldInfo

from oribi.agents.agent import agents_with_setting
from oribi.errors import OribiError, suggestion
from oribi.experiments.settings.owners import full_name
from oribi.schedules import is_float_setting
from oribi.settings import Settings

Groups = dict[str, type[Settings]]  # by owner
_MOST_LEVELS, _MOST_BITS = 32, 1024  # of nested lists and tables, and of a whole number


class Setting(NamedTuple):
    """One setting of one of the groups."""

    owner: str
    name: str
    field: FieldInfo

    def takes(self, *kinds: type) -> bool:
        """Whether its type is one of `kinds`, or a union with one."""
        return _holds(self.field.annotation, kinds)

    @property
    def is_a_collection(self) -> bool:
        """Whether it is typed as several words. A path is one, whatever else it may be in Python."""
        return self.takes(tuple, dict) and not self.takes(Path)

    @property
    def takes_a_schedule(self) -> bool:
        """Whether it may be a list of (step, value) pairs."""
        return self.owner == "agent" and is_float_setting(self.field.annotation)


def settings_of(groups: Groups) -> dict[str, Setting]:
    """Every setting, by its full name."""
    agents_names = groups["agent"].model_fields if "agent" in groups else ()
    return {
        full_name(owner, name, agents_names): Setting(owner, name, field)
        for owner, kind in groups.items()
        for name, field in kind.model_fields.items()
    }


def read_toml(path: str) -> dict[str, Any]:
    """The file's tables, or a refusal that says what is wrong with it."""
    try:
        return parse(tomllib.loads, Path(path).expanduser().read_text(encoding="utf-8-sig"), path)
    except OSError as error:
        raise OribiError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OribiError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise OribiError(f"{path} is not valid TOML: {error}.") from None


def parse(loads: Callable[[str], Any], text: str, origin: str) -> Any:
    """Reads TOML or JSON, and refuses values that are too deep or too long for Python to copy and print."""
    refusal = OribiError(f"{origin} is nested too deeply, or has a number that is too long to read.")
    try:
        parsed = loads(text)
    except (tomllib.TOMLDecodeError, json.JSONDecodeError):
        raise
    except (RecursionError, ValueError):
        raise refusal from None
    level = [parsed]
    for _ in range(_MOST_LEVELS):
        if any(isinstance(value, int) and value.bit_length() > _MOST_BITS for value in level):
            raise refusal
        nested = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        level = [value for values in nested for value in values]
    if level:
        raise refusal
    return parsed


def by_full_name(values: dict[str, Any], groups: Groups, others: Iterable[str] = ("env",)) -> dict[str, Any]:
    """Settings that stand alone or in a table named after their owner, in one dict.

    `others` are further names that the file may hold, to suggest for a misspelt one.
    """
    known, found = settings_of(groups), {}
    for key, entry in values.items():
        in_table = key in groups and isinstance(entry, dict)
        for spelling, value in entry.items() if in_table else [(key, entry)]:
            name = spelling.replace("-", "_")
            if in_table and f"{key}.{name}" in known:
                name = f"{key}.{name}"
            if name not in known:
                refuse_name(name, groups, others)
            if name in found:
                raise OribiError(f"{name} is set twice. Keep one.")
            switched_off = value == "none" and known[name].takes(type(None))  # TOML has no null.
            found[name] = None if switched_off else value
    return found


def overlay(groups: Groups, *layers: dict[str, Any]) -> dict[str, Any]:
    """Settings by their full names, with later layers winning. Entries of `env_kwargs` win one by one."""
    known, merged = settings_of(groups), dict[str, Any]()
    for layer in layers:
        for name, value in layer.items():
            both_dicts = isinstance(merged.get(name), dict) and isinstance(value, dict)
            merged[name] = merged[name] | value if both_dicts and known[name].name == "env_kwargs" else value
    return merged


def by_owner(values: dict[str, Any], groups: Groups) -> dict[str, dict[str, Any]]:
    """From full names to the keywords of each group."""
    known = settings_of(groups)
    return {
        owner: {known[name].name: value for name, value in values.items() if known[name].owner == owner}
        for owner in groups
    }


def refuse_name(name: str, groups: Groups, others: Iterable[str], spell: Callable[[str], str] = str) -> NoReturn:
    """Says that there is no such setting, with the nearest name and any agents that have it."""
    hint = suggestion(spell(name), map(spell, [*others, *settings_of(groups)]))
    if "agent" in groups and (owners := agents_with_setting(name)):
        hint = f" It is a setting of {', '.join(owners)}, not of {groups['agent'].__name__}.{hint}"
    raise OribiError(f"There is no setting {spell(name)}.{hint}")


def _holds(annotation: Any, kinds: tuple[type, ...]) -> bool:
    origin = typing.get_origin(annotation) or annotation
    if origin in (*kinds, tuple, dict):  # The arguments of a tuple or a dict are its contents, and not alternatives.
        return origin in kinds
    return any(_holds(argument, kinds) for argument in typing.get_args(annotation))

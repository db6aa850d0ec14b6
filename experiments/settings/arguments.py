"""Settings from flags and TOML files. Values stay as typed, for the settings themselves to validate."""

import argparse
import json
import tomllib
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from oribi.errors import OribiError, suggestion
from oribi.settings import Settings

Groups = dict[str, type[Settings]]


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"oribi {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise OribiError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def add_settings(self, groups: Groups) -> None:
        """A flag for each setting. Where two groups share a name, the first has the flag."""
        taken = set()
        for title, kind in groups.items():
            section = self.add_argument_group(f"{title} settings")
            for name, field in kind.model_fields.items():
                if name not in taken:
                    taken.add(name)
                    options: dict[str, Any] = {"nargs": "+" if _holds(field.annotation, tuple, dict) else None}
                    if field.annotation is bool:
                        options = {"action": argparse.BooleanOptionalAction}
                    text = (field.description or "").replace("%", "%%")
                    section.add_argument(flag(name), default=argparse.SUPPRESS, help=text, **options)

    def read(self, words: list[str], groups: Groups) -> dict[str, Any]:
        """Flags may be spelt with underscores too."""
        parts = [word.partition("=") for word in words]
        words = [a.replace("_", "-") + b + c if a.startswith("--") else a + b + c for a, b, c in parts]
        parsed, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("--"):
            _refuse_name(unknown[0][2:].partition("=")[0].replace("-", "_"), groups, "", vars(parsed), as_flag=True)
        if unknown:
            self.error(f"unexpected {unknown[0]!r}")
        fields = {name: field for kind in reversed(groups.values()) for name, field in kind.model_fields.items()}
        return {
            name: _from_words(name, value, fields[name].annotation) if name in fields else value
            for name, value in vars(parsed).items()
        }


def read_config(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OribiError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OribiError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise OribiError(f"{path} is not valid TOML: {error}.") from None


def sort_into_groups(
    values: dict[str, Any], groups: Groups, origin: str = "", others: tuple[str, ...] = ("env",)
) -> dict[str, dict[str, Any]]:
    """Gives each setting to its group. A name may stand alone, or in a table named after its group."""
    grouped: dict[str, dict[str, Any]] = {title: {} for title in groups}
    for key, value in values.items():
        in_table = key in groups and isinstance(value, dict)
        for spelling, setting in value.items() if in_table else [(key, value)]:
            name = spelling.replace("-", "_")
            owners = [title for title, kind in groups.items() if name in kind.model_fields]
            if not owners:
                _refuse_name(name, groups, origin, others)
            owner = key if in_table and key in owners else owners[0]
            if name in grouped[owner]:
                raise OribiError(f"{origin}{name} is set twice. Keep one.")
            switched_off = setting == "none" and _holds(groups[owner].model_fields[name].annotation, type(None))
            grouped[owner][name] = None if switched_off else setting  # TOML has no null.
    return grouped


def takes_a_list(name: str, groups: Groups) -> bool:
    return any(
        _holds(kind.model_fields[name].annotation, tuple) for kind in groups.values() if name in kind.model_fields
    )


def _refuse_name(name: str, groups: Groups, origin: str, others: Iterable[str], as_flag: bool = False) -> NoReturn:
    spell = flag if as_flag else str
    known = [*others, *(setting for kind in groups.values() for setting in kind.model_fields)]
    hint = suggestion(spell(name), map(spell, known))
    elsewhere = groups["agent"]._hint(name) if "agent" in groups else ""
    if elsewhere.startswith(" It is a setting of"):
        hint = f"{elsewhere.partition('.')[0]}, not of {groups['agent'].__name__}.{hint}"
    raise OribiError(f"{origin}There is no setting {spell(name)}.{hint}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _holds(annotation: Any, *kinds: Any) -> bool:
    """Whether the annotation is one of `kinds`, or a union with one."""
    origin = typing.get_origin(annotation) or annotation
    return origin in kinds or (
        origin not in (tuple, dict) and any(_holds(x, *kinds) for x in typing.get_args(annotation))
    )


def _from_words(name: str, value: Any, annotation: Any) -> Any:
    """Reads `none`, `64 64`, `64,64`, `key=value ...` and JSON."""
    words = value if isinstance(value, list) else [value]
    if words in (["none"], ["None"]) and _holds(annotation, type(None)):
        return None
    if not isinstance(value, list):
        return value
    text = " ".join(words)
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except ValueError as error:
            raise OribiError(f"{flag(name)} {text} is not valid JSON: {error}.") from None
    if not _holds(annotation, dict):
        nested = name == "convolutions"
        return [word.split(",") for word in words] if nested else text.replace(",", " ").split()
    if not all("=" in word for word in words):
        raise OribiError(f"{flag(name)} takes key=value pairs or a JSON object, but got {text!r}.")
    return {key: _literal(text) for key, _, text in (word.partition("=") for word in words)}


def _literal(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text

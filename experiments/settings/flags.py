"""Settings as flags: from words to values, and back."""

import argparse
import json
from pathlib import Path
from typing import Any, NoReturn

from oribi.errors import OribiError
from oribi.experiments.settings.groups import Groups, Setting, parse, refuse_name, settings_of


class Parser(argparse.ArgumentParser):
    """The parser of one command. It raises OribiError where argparse would exit."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"oribi {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise OribiError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def read(self, words: list[str], groups: Groups) -> dict[str, Any]:
        """Adds a flag for each setting, and parses. Only the settings that were given are returned, by full name."""
        settings = settings_of(groups)
        sections = {owner: self.add_argument_group(f"{owner} settings") for owner in groups}
        for name, setting in settings.items():
            options: dict[str, Any] = {"nargs": "+" if setting.is_a_collection else None}
            if setting.is_a_collection and setting.takes(dict):
                options["action"] = "append"
            if setting.field.annotation is bool:
                options = {"action": argparse.BooleanOptionalAction}
            text = (setting.field.description or "").replace("%", "%%")
            sections[setting.owner].add_argument(flag(name), default=argparse.SUPPRESS, help=text, **options)

        parsed, unknown = self.parse_known_args([_with_hyphens(word) for word in words])
        if unknown and unknown[0].startswith("--"):
            spelling, _, _ = unknown[0].removeprefix("--").partition("=")
            refuse_name(spelling.replace("-", "_"), groups, others=vars(parsed), spell=flag)
        if unknown:
            self.error(f"unexpected {unknown[0]!r}")
        return {
            name: _from_words(name, value, settings[name]) if name in settings else value
            for name, value in vars(parsed).items()
        }


def flag(name: str) -> str:
    """The flag of a setting."""
    return "--" + name.replace("_", "-")


def as_flag(name: str, value: Any) -> str:
    """One word that gives a setting this value."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={as_text(value)}"


def as_text(value: Any) -> str:
    """A value as it is written after its flag."""
    if value is None:
        return "none"
    if isinstance(value, str | Path):
        return str(value)
    try:
        return json.dumps(value, separators=(",", ":"), sort_keys=True)
    except TypeError:
        raise OribiError(f"{value!r} cannot be handed to a run. Put dates and times in quotes.") from None


def _with_hyphens(word: str) -> str:
    """Flags may be spelt with underscores too. A value after `=` stays as it is."""
    spelling, equals, value = word.partition("=")
    return spelling.replace("_", "-") + equals + value if word.startswith("--") else word


def _from_words(name: str, value: Any, setting: Setting) -> Any:
    """Reads `none`, `64 64`, `64,64`, `key=value ...` and JSON."""
    words = value if isinstance(value, list) else [value]
    if isinstance(words[0], list):  # The flag of a dict may be repeated, and its entries add up.
        *earlier, merged = (_from_words(name, each, setting) for each in words)
        for entries in reversed(earlier):
            merged = entries | merged if isinstance(entries, dict) and isinstance(merged, dict) else merged
        return merged
    if words in (["none"], ["None"]) and setting.takes(type(None)):
        return None
    if not isinstance(value, list):
        return value
    text = " ".join(words)
    if text.startswith(("[", "{")):
        try:
            return parse(json.loads, text, flag(name))
        except ValueError as error:
            raise OribiError(f"{flag(name)} {text[:200]} is not valid JSON: {error}.") from None
    if (setting.owner, setting.name) == ("network", "convolutions"):
        return [word.split(",") for word in words]
    if not setting.takes(dict):
        return text.replace(",", " ").split()
    if not all("=" in word for word in words):
        raise OribiError(f"{flag(name)} takes key=value pairs or a JSON object, but got {text!r}.")
    pairs = [word.split("=", 1) for word in words]
    return {key: _literal(value, flag(name)) for key, value in pairs}


def _literal(text: str, origin: str) -> Any:
    try:
        return parse(json.loads, {"True": "true", "False": "false", "None": "null"}.get(text, text), origin)
    except ValueError:
        return text

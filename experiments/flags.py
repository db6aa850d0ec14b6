"""Settings as users type them, in flags and TOML files. Values stay as typed, for the settings to validate.

Settings as flags: from words to values, and back.

Agents and parts of networks that are named in text, as `impala` or `module:attribute`.
"""

import argparse
import json
import tomllib
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import flax.linen as nn
from pydantic.fields import FieldInfo

from oribi.agents import A3C, PPO, R2D2, SAC, Agent, Impala
from oribi.agents.agent import agents_with_setting
from oribi.envs.user_modules import import_user_module
from oribi.errors import OribiError, suggestion
from oribi.experiments.config import Config, RunSettings, full_name
from oribi.networks import Network
from oribi.networks.parts import as_linen
from oribi.settings import Settings, is_float_setting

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


AGENTS: dict[str, type[Agent]] = {"impala": Impala, "r2d2": R2D2, "a3c": A3C, "ppo": PPO, "sac": SAC}


def groups_for(agent: str | None) -> Groups:
    """The groups of settings in a run of the agent with that name. None stands for what all agents have."""
    return {"agent": Agent if agent is None else find_agent(agent), "network": Network, "run": RunSettings}


def build_config(values: dict[str, Any], groups: Groups) -> Config:
    """Validates settings by their full names, and imports the parts of the network that they name."""
    keywords = by_owner(values, groups)
    network = keywords["network"]
    for part, load in (("torso", _make_module), ("memory", _make_module), ("head", _import_attribute)):
        if isinstance(network.get(part), str) and ":" in network[part]:
            network[part] = load(network[part])
    agent = cast(Agent, groups["agent"](**keywords["agent"]))
    return Config(agent, Network(**network), RunSettings(**keywords["run"]))


def find_agent(name: str) -> type[Agent]:
    """The class with that short name, or at module:Class."""
    found = _import_attribute(name) if ":" in name else AGENTS.get(name.lower())
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise OribiError(
            f"{name!r} is not an agent.{suggestion(name, AGENTS)} Choose {', '.join(AGENTS)} or module:Class."
        )
    return found


def _make_module(path: str) -> Any:
    found = _import_attribute(path)
    try:
        return found if isinstance(as_linen(found), nn.Module) else found()
    except TypeError as error:
        raise OribiError(f"{path} must be a Flax module, or make one without arguments: {error}.") from None


def _import_attribute(path: str) -> Any:
    module_name, _, name = path.partition(":")
    module = import_user_module(module_name)
    if not hasattr(module, name):
        raise OribiError(f"The module {module_name} has no {name!r}.{suggestion(name, dir(module))}")
    return getattr(module, name)

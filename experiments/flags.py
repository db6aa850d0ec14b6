"""Settings as text: command-line flags and TOML files.

Flags and files are both read into one dict by full name, with the values as they were typed. `Schema.build_config`
then validates that dict, and imports the agent and modules that it names as `module:attribute`.
"""

import argparse
import functools
import json
import re
import tomllib
import typing
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, Self, cast

import flax.linen as nn
from pydantic.fields import FieldInfo

import oribi.agents
from oribi.agents import Agent
from oribi.agents.agent import agents_with_setting
from oribi.envs.lookup import import_user_module
from oribi.errors import OribiError, suggestion
from oribi.experiments.config import Config, RunSettings, full_name
from oribi.networks import Network
from oribi.networks.parts import as_linen
from oribi.settings import Settings, is_float_setting

# Every public agent that has a loss, by its class's name in snake case.
AGENTS: dict[str, type[Agent]] = {
    re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower(): kind
    for name in sorted(oribi.agents.__all__, key=str.lower)
    if isinstance(kind := getattr(oribi.agents, name), type) and issubclass(kind, Agent) and kind.loss is not Agent.loss
}
Values = dict[str, Any]  # settings by full name
_MAX_DEPTH = 32  # of nested lists and tables
_MAX_BITS = 1024  # of an integer
# What --help shows after a flag, for the first of these types that its setting takes.
_PLACEHOLDERS = {Path: "PATH", dict: "KEY=VALUE", tuple: "VALUE", int: "N", float: "X", str: "NAME"}


class Setting(NamedTuple):
    """The definition of one setting."""

    owner: str
    name: str
    field: FieldInfo

    def takes(self, *kinds: type) -> bool:
        """Whether the setting's type is one of `kinds`, or a union with one."""
        return _allows(self.field.annotation, kinds)

    @property
    def takes_a_schedule(self) -> bool:
        """Whether the setting's value may be a list of (step, value) pairs."""
        return self.owner == "agent" and is_float_setting(self.field.annotation)

    @property
    def choices(self) -> list[str]:
        """The words that the setting's type lists as its values, if any."""
        return _literals(self.field.annotation)


class Schema:
    """The settings that a command or a file accepts. `owners` has the class of each owner's settings."""

    def __init__(self, owners: Mapping[str, type[Settings]]) -> None:
        self.owners = owners
        agent_settings = owners["agent"].model_fields if "agent" in owners else ()
        self.settings = {
            full_name(owner, name, agent_settings): Setting(owner, name, field)
            for owner, kind in owners.items()
            for name, field in kind.model_fields.items()
        }

    @classmethod
    def for_agent(cls, agent: str | None) -> Self:
        """The schema of a run of the named agent. With None, it has only the settings that all agents share."""
        return cls({"agent": Agent if agent is None else find_agent(agent), "network": Network, "run": RunSettings})

    def read_table(self, table: dict[str, Any], other_keys: Iterable[str] = ()) -> Values:
        """The settings in a TOML table, where each stands alone or in a subtable that is named after its owner.

        `other_keys` are further keys that the file may hold, to suggest for a misspelt one.
        """
        values = {}
        for key, entry in table.items():
            is_subtable = key in self.owners and isinstance(entry, dict)
            for spelling, value in entry.items() if is_subtable else [(key, entry)]:
                name = spelling.replace("-", "_")
                if is_subtable and f"{key}.{name}" in self.settings:
                    name = f"{key}.{name}"
                if name not in self.settings:
                    self.refuse_name(name, other_keys)
                if name in values:
                    raise OribiError(f"{name} is set twice. Keep one.")
                switched_off = value == "none" and self.settings[name].takes(type(None))  # TOML has no null.
                values[name] = None if switched_off else value
        return values

    def merge(self, *layers: Values) -> Values:
        """The settings of all layers, where later ones win. The entries of `env_kwargs` win one by one."""
        merged: Values = {}
        for layer in layers:
            for name, value in layer.items():
                both_dicts = isinstance(merged.get(name), dict) and isinstance(value, dict)
                is_env_kwargs = self.settings[name].name == "env_kwargs"
                merged[name] = merged[name] | value if both_dicts and is_env_kwargs else value
        return merged

    def build_config(self, values: Values) -> Config:
        """Validates a run's settings, and imports the parts of the network that they name."""
        keywords: dict[str, dict[str, Any]] = {owner: {} for owner in self.owners}
        for name, value in values.items():
            keywords[self.settings[name].owner][self.settings[name].name] = value
        network = keywords["network"]
        for part, load in (("torso", _load_module), ("memory", _load_module), ("head", _import_attribute)):
            if isinstance(network.get(part), str) and ":" in network[part]:
                network[part] = load(network[part])
        agent = cast(Agent, self.owners["agent"](**keywords["agent"]))
        return Config(agent, Network(**network), RunSettings(**keywords["run"]))

    def refuse_name(self, name: str, other_keys: Iterable[str], spell: Callable[[str], str] = str) -> NoReturn:
        """Raises for a name that is no setting, with the nearest name and any agents that have such a setting."""
        hint = suggestion(spell(name), map(spell, [*other_keys, *self.settings]))
        if "agent" in self.owners and (agents := agents_with_setting(name)):
            hint = f" It is a setting of {', '.join(agents)}, not of {self.owners['agent'].__name__}.{hint}"
        raise OribiError(f"There is no setting {spell(name)}.{hint}")


def _allows(annotation: Any, kinds: tuple[type, ...]) -> bool:
    origin = typing.get_origin(annotation) or annotation
    if origin in (*kinds, tuple, dict):  # The arguments of a tuple or a dict are its contents, and not alternatives.
        return origin in kinds
    return any(_allows(argument, kinds) for argument in typing.get_args(annotation))


def _literals(annotation: Any) -> list[str]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return list(map(str, arguments))
    return [] if origin in (tuple, dict) else [word for argument in arguments for word in _literals(argument)]


# Flags


class Parser(argparse.ArgumentParser):
    """The argument parser of one command. It raises OribiError where argparse would exit."""

    def __init__(self, command: str, description: str) -> None:
        formatter = functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=32)
        super().__init__(f"oribi {command}", description=description, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise OribiError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def read(
        self,
        argv: list[str],
        owners: Mapping[str, type[Settings]],
        common: Sequence[str] = (),
        in_presets: Container[str] = (),
        hidden: Container[str] = (),
    ) -> Values:
        """Adds a flag for each setting and parses. Returns the parser's own arguments, and the given settings.

        --help shows the `common` settings first, and says that a preset may replace the default of those `in_presets`.
        It leaves out the `hidden` ones, which the command refuses with a reason of its own.
        """
        schema = Schema(owners)
        sections = {title: self.add_argument_group(f"{title} settings") for title in ("common", *owners)}
        for name in dict.fromkeys([*common, *schema.settings]):
            setting = schema.settings[name]
            text = _help_text(setting.field, setting.name in in_presets).replace("%", "%%")
            section = sections["common" if name in common else setting.owner]
            text = argparse.SUPPRESS if name in hidden else text
            section.add_argument(_flag(name), default=argparse.SUPPRESS, help=text, **_options(setting))

        parsed, unknown = self.parse_known_args([_with_hyphens(argument) for argument in argv])
        if unknown and unknown[0].startswith("--"):
            spelling, _, _ = unknown[0].removeprefix("--").partition("=")
            schema.refuse_name(spelling.replace("-", "_"), other_keys=vars(parsed), spell=_flag)
        if unknown:
            self.error(f"unexpected {unknown[0]!r}")
        return {
            name: _read_flag(name, value, schema.settings[name]) if name in schema.settings else value
            for name, value in vars(parsed).items()
        }


def as_flag(name: str, value: Any) -> str:
    """The single argument that gives a setting this value."""
    if isinstance(value, bool):
        return _flag(name if value else f"no_{name}")
    return f"{_flag(name)}={as_text(value)}"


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


def describe_value(value: Any) -> str:
    """A value for a reader: as it is written after its flag or, if no flag can hold it, by its name."""
    try:
        return as_text(value)
    except OribiError:
        return getattr(value, "__name__", type(value).__name__)


def _help_text(field: FieldInfo, in_presets: bool) -> str:
    """A setting's description and its default, unless that is empty or the description explains it."""
    text, default = field.description or "", field.get_default(call_default_factory=True)
    if field.is_required():
        return f"{text} Required."
    shown = "not set" if default is None else describe_value(default)
    if in_presets:
        return f"{text} Default: the preset's, or else {shown}."
    return text if shown in ("[]", "{}") or (default is None and "default" in text) else f"{text} Default: {shown}."


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _options(setting: Setting) -> dict[str, Any]:
    """The keywords of `add_argument` for a setting."""
    if setting.field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    placeholders = [text for kind, text in _PLACEHOLDERS.items() if setting.takes(kind)][:1]
    forms = setting.choices + placeholders or ["VALUE"]
    options = {"metavar": f"{{{','.join(forms)}}}" if setting.choices else forms[0]}
    if setting.takes(Path) or not setting.takes(tuple, dict):  # A path is one argument, whatever else Python may give.
        return options
    return options | {"nargs": "+", "action": "append" if setting.takes(dict) else "store"}


def _with_hyphens(argument: str) -> str:
    """Lets a flag be spelt with underscores too. A value after `=` stays as it is."""
    spelling, equals, value = argument.partition("=")
    return spelling.replace("_", "-") + equals + value if argument.startswith("--") else argument


def _read_flag(name: str, value: Any, setting: Setting) -> Any:
    """A setting's value from its flag's arguments: `none`, `64 64`, `64,64`, `key=value ...` or JSON."""
    arguments = value if isinstance(value, list) else [value]
    if isinstance(arguments[0], list):  # The flag of a dict may be repeated, and its entries add up.
        *earlier, merged = (_read_flag(name, each, setting) for each in arguments)
        for entries in reversed(earlier):
            merged = entries | merged if isinstance(entries, dict) and isinstance(merged, dict) else merged
        return merged
    if arguments in (["none"], ["None"]) and setting.takes(type(None)):
        return None
    if not isinstance(value, list):
        return value
    text = " ".join(arguments)
    if text.startswith(("[", "{")):
        try:
            return _parse(json.loads, text, _flag(name))
        except ValueError as error:
            raise OribiError(f"{_flag(name)} {text[:200]} is not valid JSON: {error}.") from None
    if (setting.owner, setting.name) == ("network", "convolutions"):
        return [layer.split(",") for layer in arguments]
    if not setting.takes(dict):
        return text.replace(",", " ").split()
    if not all("=" in argument for argument in arguments):
        raise OribiError(f"{_flag(name)} takes key=value pairs or a JSON object, but got {text!r}.")
    pairs = [argument.split("=", 1) for argument in arguments]
    return {key: _literal(value, _flag(name)) for key, value in pairs}


def _literal(text: str, origin: str) -> Any:
    """The value of JSON text or of a Python constant. Any other text is a string."""
    try:
        return _parse(json.loads, {"True": "true", "False": "false", "None": "null"}.get(text, text), origin)
    except ValueError:
        return text


# Files


def read_toml(path: str) -> dict[str, Any]:
    """The contents of a TOML file. Raises an OribiError that says what is wrong with it."""
    try:
        return _parse(tomllib.loads, Path(path).expanduser().read_text(encoding="utf-8-sig"), path)
    except OSError as error:
        raise OribiError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OribiError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise OribiError(f"{path} is not valid TOML: {error}.") from None


def _parse(loads: Callable[[str], Any], text: str, origin: str) -> Any:
    """Parses TOML or JSON, and refuses values that are too deep or too long for Python to copy and print."""
    refusal = OribiError(f"{origin} is nested too deeply, or has a number that is too long to read.")
    try:
        parsed = loads(text)
    except (tomllib.TOMLDecodeError, json.JSONDecodeError):
        raise
    except (RecursionError, ValueError):
        raise refusal from None
    level = [parsed]
    for _ in range(_MAX_DEPTH):
        if any(isinstance(value, int) and value.bit_length() > _MAX_BITS for value in level):
            raise refusal
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        level = [value for values in nested for value in values]
    if level:
        raise refusal
    return parsed


# Agents and modules that are named in text


def find_agent(name: str) -> type[Agent]:
    """The agent's class, from a short name such as `impala` or from `module:Class`."""
    found = _import_attribute(name) if ":" in name else AGENTS.get(name.lower())
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise OribiError(
            f"{name!r} is not an agent.{suggestion(name, AGENTS)} Choose {', '.join(AGENTS)} or module:Class."
        )
    return found


@functools.cache  # Runs share a compiled program only if they have the very same module.
def _load_module(path: str) -> Any:
    found = _import_attribute(path)
    try:
        return as_linen(found if isinstance(as_linen(found), nn.Module) else found())
    except TypeError as error:
        raise OribiError(f"{path} must be a Flax module, or make one without arguments: {error}.") from None


def _import_attribute(path: str) -> Any:
    module_name, _, name = path.partition(":")
    module = import_user_module(module_name)
    if not hasattr(module, name):
        raise OribiError(f"The module {module_name} has no {name!r}.{suggestion(name, dir(module))}")
    return getattr(module, name)

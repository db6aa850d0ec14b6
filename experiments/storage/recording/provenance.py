"""What each start of a run was made with: its command, library versions and the user's code."""

import functools
import importlib.metadata
import inspect
import logging
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn

import oribi
from oribi.envs.source import EnvSource
from oribi.experiments.settings.owners import Config
from oribi.experiments.storage.env_identity import CODE, identities
from oribi.experiments.storage.record import Record, Start
from oribi.experiments.storage.recording.captures import Captures, instructions
from oribi.experiments.storage.recording.digests import digest
from oribi.networks.built_model import BuiltModel

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "envpool", "orbax-checkpoint")
_NOT_THE_USERS = ("oribi", "flax", "gymnasium", "pydantic", *sys.stdlib_module_names)  # Their versions are recorded.
_log = logging.getLogger("oribi")


def describe_start(step: int, record: Record, config: Config, source: EnvSource, model: BuiltModel) -> Start:
    """An entry of the record's `starts`."""
    network = [config.network.torso, config.network.memory, model.tower.head]
    code: dict[str, list[Any]] = {
        "agent": [type(config.agent), *(type(part.module) for part in model.own_parts.modules.values())],
        "network": [type(module) for part in network for module in _modules_in(part)],
        "env": [*source.code(), *source.wrappers],
    }
    functions = [task.captured[CODE].digest for task in identities(record) if task.captured and CODE in task.captured]
    return Start(
        step=step,
        steps=config.run.steps,
        learning_rate=record.agent["learning_rate"],
        command=sys.orig_argv,
        versions={"oribi": oribi.__version__, "python": platform.python_version(), **library_versions()},
        code={
            **{part: _hash_files(things) for part, things in code.items()},
            "agent class": _hash_classes(code["agent"], Captures().digest),
            "network class": _hash_classes(code["network"], Captures().digest),
            "env class": _hash_classes(code["env"], digest),  # The env's identity has what it captures.
            "env function": digest(functions) if functions else None,
        },
    )


def warn_of_changes(before: Start, now: Start) -> None:
    """Says if the code or a library is not what the run last used."""
    parts = {name.partition(" ")[0]: None for name, old in before.code.items() if now.code.get(name, old) != old}
    changed = [f"the {part}'s code" for part in parts]
    for library, old in before.versions.items():
        if now.versions.get(library, old) != old:
            changed.append(f"{library} ({old} then, {now.versions[library]} now)")
    if changed:
        _log.warning(f"The run goes on, but these have changed since it last started: {', '.join(changed)}.")


@functools.cache
def library_versions() -> dict[str, str]:
    """Of those that can change a result, by name."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _modules_in(part: Any) -> list[nn.Module]:
    """A Flax module, and those in its fields."""
    if isinstance(part, list | tuple):
        return [module for item in part for module in _modules_in(item)]
    if not isinstance(part, nn.Module):
        return []
    return [part, *_modules_in([value for name, value in vars(part).items() if "parent" not in name])]


def _hash_classes(things: list[Any], hash_all: Callable[[Any], str]) -> str | None:
    """A digest of the user's classes and functions alone, which comments and the rest of their files do not change."""
    unbound = [thing.func if isinstance(thing, functools.partial) else thing for thing in things]
    parts = [[owner, _instructions_of(owner)] for thing in unbound for owner in _users_owners(thing)]
    return hash_all(parts) if parts else None


def _hash_files(things: list[Any]) -> str | None:
    """A digest of the files that define the user's classes and functions, or None if none are the user's."""
    parts = [part for thing in things for part in _code_of(thing)]
    return digest(parts) if parts else None


def _code_of(thing: Any) -> list[Any]:
    """The whole file of a module. In a script, whose other lines change from run to run, only the thing itself."""
    if isinstance(thing, functools.partial):
        return [*_code_of(thing.func), thing.args, thing.keywords]
    found: list[Any] = []
    for owner in _users_owners(thing):
        file = getattr(sys.modules.get(owner.__module__), "__file__", None)
        if owner.__module__ != "__main__" and file and Path(file).is_file():
            found.append(Path(file).read_bytes().splitlines())  # by lines, so that line endings do not count
        else:
            found += _instructions_of(owner)
    return found


def _users_owners(thing: Any) -> list[Any]:
    """A function, or a class and its bases, as far as they are the user's."""
    owners = thing.__mro__ if inspect.isclass(thing) else [thing]
    homes = [getattr(owner, "__module__", None) or "builtins" for owner in owners]
    return [owner for owner, home in zip(owners, homes, strict=True) if home.partition(".")[0] not in _NOT_THE_USERS]


def _instructions_of(owner: Any) -> list[Any]:
    members = vars(owner).values() if inspect.isclass(owner) else [owner]
    return [instructions(inspect.unwrap(member).__code__) for member in members if inspect.isfunction(member)]

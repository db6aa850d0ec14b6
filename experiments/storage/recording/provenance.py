"""What each start of a run was made with: its command, library versions and the user's code."""

import functools
import importlib.metadata
import inspect
import logging
import platform
import sys
from pathlib import Path
from typing import Any

import flax.linen as nn

import oribi
from oribi.envs.source import EnvSource
from oribi.experiments.settings.owners import Config
from oribi.experiments.storage.env_identity import CODE, identities
from oribi.experiments.storage.record import Record, Start
from oribi.experiments.storage.recording.captures import instructions
from oribi.experiments.storage.recording.digests import digest
from oribi.networks.built_model import BuiltModel

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "envpool", "orbax-checkpoint")
_NOT_THE_USERS = ("oribi", "flax", "gymnasium", "pydantic", *sys.stdlib_module_names)  # Their versions are recorded.
_log = logging.getLogger("oribi")


def describe_start(step: int, record: Record, config: Config, source: EnvSource, model: BuiltModel) -> Start:
    """An entry of the record's `starts`."""
    modules = [config.network.torso, config.network.memory, model.tower.head]
    functions = [task.captured[CODE].digest for task in identities(record) if task.captured and CODE in task.captured]
    return Start(
        step=step,
        steps=config.run.steps,
        learning_rate=record.agent["learning_rate"],
        command=sys.orig_argv,
        versions={"oribi": oribi.__version__, "python": platform.python_version(), **library_versions()},
        code={
            "agent": _hash_code(
                [type(config.agent), *(type(part.module) for part in model.own_parts.modules.values())]
            ),
            "network": _hash_code([type(module) for part in modules for module in _modules_in(part)]),
            "env": _hash_code([*source.code(), *source.wrappers]),
            "env function": digest(functions) if functions else None,
        },
    )


def warn_of_changes(before: Start, now: Start) -> None:
    """Says if the code or a library is not what the run last used."""
    changed = [f"the {part}'s code" for part, old in before.code.items() if now.code.get(part, old) != old]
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


def _hash_code(things: list[Any]) -> str | None:
    """Of the classes and functions that are the user's, or None if there are none."""
    parts = [part for thing in things for part in _code_of(thing)]
    return digest(parts) if parts else None


def _code_of(thing: Any) -> list[Any]:
    """The whole file of a module. In a script, whose other lines change from run to run, only the thing itself."""
    if isinstance(thing, functools.partial):
        return [*_code_of(thing.func), thing.args, thing.keywords]
    found: list[Any] = []
    for owner in thing.__mro__ if inspect.isclass(thing) else [thing]:
        home = getattr(owner, "__module__", None) or "builtins"
        if home.partition(".")[0] in _NOT_THE_USERS:
            continue
        file = getattr(sys.modules.get(home), "__file__", None)
        if home != "__main__" and file and Path(file).is_file():
            found.append(Path(file).read_bytes().splitlines())  # by lines, so that line endings do not count
        else:
            members = vars(owner).values() if inspect.isclass(owner) else [owner]
            found += [instructions(inspect.unwrap(member).__code__) for member in members if inspect.isfunction(member)]
    return found

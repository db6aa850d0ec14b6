"""A user's Flax modules as JSON. Reading one back calls nothing but Flax module classes.

The agent that a stored run's policy acts with.

From a run that is set up to its record, and from a record back to settings.

What each start of a run was made with: its command, library versions and the user's code.

Whether a stored run can go on under the settings that are wanted now.
"""

import dataclasses
import functools
import importlib.metadata
import inspect
import json
import logging
import math
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import oribi
from oribi.agents import Agent
from oribi.agents.agent import agent_classes
from oribi.envs.batched import EnvSource
from oribi.errors import OribiError
from oribi.experiments.config import FIXED_FOR_A_RUN, OF_THE_MACHINE, Config, RunSettings, flatten
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.encoding import UNSTORABLE, digest, is_complete, plain_json
from oribi.experiments.storage.env_identity import (
    CODE,
    Captures,
    describe_object,
    env_differences,
    has_this_python,
    identities,
    instructions,
)
from oribi.experiments.storage.record import FORMAT_VERSION, PLAIN_AGENT, Record, Start
from oribi.experiments.storage.trust import Trust, is_own_run
from oribi.networks import Network
from oribi.networks.built_model import BuiltModel
from oribi.runtime.devices import Layout
from oribi.runtime.machine import usable_cores
from oribi.runtime.policy import Policy
from oribi.runtime.serving import STAND_INS, PlainAgent, Serving
from oribi.settings import fill_in
from oribi.specs import Spec

_NNX_MODULE = "flax.nnx.module.Module"  # by name, because NNX is slow to import
_FUNCTIONS = {name: getattr(nn, name) for name in ("relu", "tanh", "sigmoid", "elu", "gelu", "silu", "leaky_relu")}
_DTYPES = {name: getattr(jnp, name) for name in ("float32", "bfloat16", "float16", "int32")}


def describe_value(value: Any) -> Any:
    """A module, or one of its fields, as JSON. What is not data is marked as unstorable."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, nn.Module):
        value = value if value.scope is None else value.unbind()[0]  # Its weights are in the checkpoints.
        fields = [f for f in dataclasses.fields(value) if f.init and f.name != "parent"]
        changed = {f.name: getattr(value, f.name) for f in fields if getattr(value, f.name) is not f.default}
        path = f"{type(value).__module__}:{type(value).__qualname__}"
        return {"module": path, "fields": {name: describe_value(field) for name, field in changed.items()}}
    if _is_nnx_class(value):
        return {"nnx": f"{value.__module__}:{value.__qualname__}"}
    if isinstance(value, flax.core.FrozenDict):
        value = dict(value)
    if type(value) in (tuple, list):
        return {type(value).__name__: [describe_value(part) for part in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: describe_value(part) for key, part in value.items()}}
    for kind, known in (("function", _FUNCTIONS), ("dtype", _DTYPES)):
        if name := next((name for name, candidate in known.items() if candidate is value), None):
            return {kind: name}
    return describe_object(value)


def rebuild_value(stored: Any, trust: Trust) -> Any:
    """The inverse of `describe_value`. It raises at anything that is unstorable or not trusted."""
    rebuild = functools.partial(rebuild_value, trust=trust)
    match stored:
        case {"module": str(path), "fields": dict(fields)}:
            kind = trust.find_class(path, _is_linen_class, "a Flax module class")
            return kind(**{name: rebuild(field) for name, field in fields.items()})
        case {"nnx": str(path)}:
            return trust.find_class(path, _is_nnx_class, "a Flax module class")
        case {"tuple": parts}:
            return tuple(map(rebuild, parts))
        case {"list": parts}:
            return list(map(rebuild, parts))
        case {"dict": dict(parts)}:
            return {key: rebuild(part) for key, part in parts.items()}
        case {"function": name} if name in _FUNCTIONS:
            return _FUNCTIONS[name]
        case {"dtype": name} if name in _DTYPES:
            return _DTYPES[name]
        case dict():
            raise OribiError(f"it holds {next(iter(stored.values()), None)}, which is not stored as data")
    return stored


def _is_linen_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _is_nnx_class(value: Any) -> bool:
    return isinstance(value, type) and any(f"{x.__module__}.{x.__name__}" == _NNX_MODULE for x in value.__mro__)


def name_agent(agent: Agent) -> str:
    """The record's `policy_agent`: the name of a stand-in, or the import path of a user's class."""
    kind = type(agent)
    if kind is PlainAgent:
        return PLAIN_AGENT
    return kind.__name__ if kind in STAND_INS.values() else _path_of(kind)


def stored_agent(stored: Record, given: Agent | type[Agent] | None, trust: Trust) -> Agent:
    """The agent that `name_agent` named, with the run's settings."""
    name = stored.policy_agent
    if isinstance(given, Agent):
        return given
    if given is not None and not (isinstance(given, type) and issubclass(given, Agent)):
        raise OribiError(f"agent must be an agent or its class, but it is {given!r}.")
    if given is None and name == PLAIN_AGENT:
        return PlainAgent(meaning=stored.outputs)
    kind = given or STAND_INS.get(name) or _users_class(name, trust)
    settings = {name: value for name, value in stored.agent.items() if name in kind.model_fields}
    if objects := [name for name, value in settings.items() if not is_complete(value)]:
        raise OribiError(
            f"The run's {', '.join(objects)} is not stored as data. Pass agent={kind.__name__}(...) to load."
        )
    return kind(**settings)


def _path_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _users_class(path: str, trust: Trust) -> type[Agent]:
    """The class that this process has defined, as in a script or a notebook, or else one that it may import."""
    if defined := [kind for kind in agent_classes() if _path_of(kind) == path]:
        return defined[-1]
    try:
        return trust.find_class(path, lambda found: isinstance(found, type) and issubclass(found, Agent), "an agent")
    except OribiError as error:
        raise OribiError(
            f"The run's policy acts as {path} does, but {error}. "
            "Pass that class with load(folder, agent=...), or to oribi eval as --agent module:Class."
        ) from None


_MODULE_SETTINGS = ("torso", "memory", "head")
_STORED_WITH_THE_ENV = ("env_kwargs", "wrappers", "backend", "atari_protocol")


def describe_run(config: Config, given: set[str], env: dict[str, Any], serving: Serving, layout: Layout) -> Record:
    """The record of a run with these resolved settings.

    `given` has the full names of the settings that the user chose, and `env` is from `describe_env`.
    """
    network, placement, model = config.network, layout.placement, serving.model
    run = {name: value for name, value in config.run if name not in _STORED_WITH_THE_ENV}
    modules = {"torso": network.torso, "memory": network.memory, "head": model.tower.head if network.head else None}
    record = {
        "format_version": FORMAT_VERSION,
        "oribi_version": oribi.__version__,
        "algorithm": type(config.agent).__name__,
        "outputs": model.outputs,
        "needs": {"width": model.needs.width, "further_outputs": model.needs.further_outputs},
        "policy_agent": name_agent(serving.agent),
        "agent": {name: x if is_complete(plain_json(x)) else describe_object(x) for name, x in config.agent},
        "network": dict(network) | {name: describe_value(part) for name, part in modules.items()},
        **env,
        "run": run | {"init_from": _describe_init_from(config.run.init_from)},
        "given": sorted(given),
        "hardware": {
            "hosts": layout.hosts.count,
            "cores": usable_cores(),
            "devices": len({*placement.learner, *placement.actors}),
            "device": placement.learner[0].device_kind,
        },
        "spaces": model.spec.to_json(),
    }
    return Record.model_validate(plain_json(record))


def stored_spec(stored: Record) -> Spec | None:
    """The run's spaces, or None if they are damaged."""
    try:
        return Spec.from_json(stored.spaces)
    except (LookupError, TypeError, ValueError):
        return None


def _describe_init_from(given: Any) -> Any:
    """Weights are known by their hash, so that reports can tell such runs apart."""
    if given is None or isinstance(given, Path):
        return given
    params = given.params if isinstance(given, Policy) else given
    return {UNSTORABLE: "weights", "digest": digest(jax.tree.leaves(params))}


def inherited_settings(stored: Record, given: RunSettings) -> dict[str, dict[str, Any]]:
    """What a resumed run takes from its record, by owner. Modules and other objects must be passed again."""

    def plain_values(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if not isinstance(value, dict) and is_complete(value)}

    if stored.run.get("wandb_project") and "wandb_project" not in given.model_fields_set and not is_own_run(stored):
        raise OribiError(
            f"The run sends its metrics to the Weights & Biases project {stored.run['wandb_project']!r}, which is not "
            "done on a run's word alone. Give wandb_project again, or set it to none."
        )
    run = {name: value for name, value in stored.run.items() if name not in OF_THE_MACHINE}
    if isinstance(run.get("init_from"), dict):
        del run["init_from"]
    return {"agent": plain_values(stored.agent), "network": plain_values(stored.network), "run": run}


def stored_network(stored: Record, given: Network | None, trust: Trust) -> Network:
    """The run's network. Settings of `given` replace the stored ones."""
    given = given or Network()
    settings = dict(stored.network)
    for name in _MODULE_SETTINGS:
        if name not in given.model_fields_set:
            try:
                settings[name] = rebuild_value(settings[name], trust)
            except (OribiError, TypeError, ValueError) as error:
                raise OribiError(
                    f"The run's {name} cannot be rebuilt: {error}. Pass network=oribi.Network({name}=...) to load."
                ) from None
    if head := settings["head"]:  # The record holds the head itself, and the setting is a function that makes it.
        settings["head"] = lambda num_outputs: head
    return fill_in(given, settings)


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

"""The agent that a stored run's policy acts with."""

import functools
from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.agents.agent import agent_classes
from oribi.errors import OribiError
from oribi.experiments.storage.recording.module_records import is_complete
from oribi.experiments.storage.trust import import_named_by_run
from oribi.runtime.serving.stand_in import STAND_INS, PlainAgent

_PLAIN = "plain"
_RELEASED_PLAIN_AGENTS = ("Impala", "A3C", "PPO")


def name_agent(agent: Agent) -> str:
    """The record's `policy_agent`: the name of a stand-in, or the import path of a user's class."""
    kind = type(agent)
    if kind is PlainAgent:
        return _PLAIN
    return kind.__name__ if kind in STAND_INS.values() else _path_of(kind)


def stored_agent(stored: dict[str, Any], given: Agent | type[Agent] | None, untrusted: Path) -> Agent:
    """That agent with the run's settings. Only the user's own code is imported for it, and none from `untrusted`."""
    name = stored.get("policy_agent") or _implied_name(stored)
    if isinstance(given, Agent):
        return given
    if given is not None and not (isinstance(given, type) and issubclass(given, Agent)):
        raise OribiError(f"agent must be an agent or its class, but it is {given!r}.")
    if given is None and name == _PLAIN:
        return PlainAgent(meaning=stored["outputs"])
    kind = given or STAND_INS.get(name) or _users_class(name, untrusted)
    settings = {name: value for name, value in stored["agent"].items() if name in kind.model_fields}
    if objects := [name for name, value in settings.items() if not is_complete(value)]:
        raise OribiError(
            f"The run's {', '.join(objects)} is not stored as data. Pass agent={kind.__name__}(...) to load."
        )
    return kind(**settings)


def knows_scale_of_values(stored: dict[str, Any]) -> bool:
    """A run from before `policy_agent` does not say whether an agent of the user's rescaled its values."""
    return "policy_agent" in stored or stored["algorithm"] in (*_RELEASED_PLAIN_AGENTS, "R2D2")


def _implied_name(stored: dict[str, Any]) -> str:
    is_r2d2 = stored["algorithm"] == "R2D2" and "value_rescaling" in stored["agent"]
    return "R2D2" if is_r2d2 else _PLAIN


def _path_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _users_class(path: str, untrusted: Path) -> type[Agent]:
    """One that this process has defined, as in a script or a notebook, or else one that it can import."""
    if defined := [kind for kind in agent_classes() if _path_of(kind) == path]:
        return defined[-1]
    module_name, _, name = path.partition(":")
    try:
        module = import_named_by_run(module_name, untrusted)
        found = functools.reduce(getattr, name.split("."), module)
        if isinstance(found, type) and issubclass(found, Agent):
            return found
        cause = "it is not an agent"
    except AttributeError:
        cause = "it cannot be imported"
    except OribiError as error:
        cause = str(error)
    raise OribiError(
        f"The run's policy acts as {path} does, but {cause}. "
        "Pass that class with load(folder, agent=...), or to oribi eval as --agent module:Class."
    )

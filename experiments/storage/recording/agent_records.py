"""The agent that a stored run's policy acts with."""

from oribi.agents import Agent
from oribi.agents.agent import agent_classes
from oribi.errors import OribiError
from oribi.experiments.storage.record import PLAIN_AGENT, Record
from oribi.experiments.storage.recording.env_arguments import is_complete
from oribi.experiments.storage.trust import Trust
from oribi.runtime.serving.stand_in import STAND_INS, PlainAgent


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

"""The flags that say which policy of a stored run is meant."""

from typing import Any

from oribi.agents import Agent
from oribi.experiments.flags import Parser, find_agent
from oribi.experiments.storage.loading import Which


def add_policy_flags(parser: Parser) -> None:
    """Adds --checkpoint and --agent."""
    parser.add_argument("--checkpoint", default="latest", help="latest, best, or the step of one that is kept.")
    parser.add_argument("--agent", help="module:Class, for an agent of yours that the run needs and cannot import.")


def read_policy_flags(values: dict[str, Any]) -> tuple[Which, type[Agent] | None]:
    """Takes them out of the parsed values."""
    which, agent = values.pop("checkpoint"), values.pop("agent")
    return int(which) if which.replace("_", "").isdecimal() else which, find_agent(agent) if agent else None

"""The three owners of a run's settings. A user's agent may give a setting the same name as one of the others'."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from oribi.agents import Agent
from oribi.experiments.settings.run import RunSettings
from oribi.networks import Network
from oribi.settings import given_values


class Config(NamedTuple):
    """All settings of a run, by their owner."""

    agent: Agent
    network: Network
    run: RunSettings


def full_name(owner: str, name: str, agents_names: Container[str]) -> str:
    """A setting's name among those of all owners, as in `network.memory_size` if the agent has a `memory_size` too."""
    return f"{owner}.{name}" if owner != "agent" and name in agents_names else name


def flatten(by_owner: Mapping[str, Mapping[str, Any]], agents_names: Container[str]) -> dict[str, Any]:
    """The settings of several owners in one dict, under their full names."""
    return {
        full_name(owner, name, agents_names): value
        for owner, settings in by_owner.items()
        for name, value in settings.items()
    }


def given_names(config: Config) -> set[str]:
    """The full names of the settings that were not left out."""
    given = {owner: given_values(settings) for owner, settings in config._asdict().items()}
    return set(flatten(given, type(config.agent).model_fields))

"""Agents and parts of networks that are named in text, as `impala` or `module:attribute`."""

from typing import Any, cast

import flax.linen as nn

from oribi.agents import A3C, PPO, R2D2, SAC, Agent, Impala
from oribi.envs.user_modules import import_user_module
from oribi.errors import OribiError, suggestion
from oribi.experiments.settings.groups import Groups, by_owner
from oribi.experiments.settings.owners import Config
from oribi.experiments.settings.run import RunSettings
from oribi.networks import Network
from oribi.networks.building.bridge import as_linen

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

"""Which runs can share one compiled program: those that differ only in seeds, folders and float settings."""

from typing import Any

from oribi.errors import OribiError
from oribi.experiments.settings.owners import Config
from oribi.runtime.steering import float_names, structure_of


def shared_settings(config: Config) -> dict[str, Any]:
    """All that such runs must have in common, by name."""
    agent, floats = config.agent, float_names(config.agent)
    shared = {name: value for name, value in agent if name not in floats} | {"the agent's class": type(agent)}
    shared |= {"the agent's outputs, passes or sizes of replay": structure_of(agent)}
    shared |= {f"network.{name}": value for name, value in config.network}
    return shared | {f"run.{name}": value for name, value in config.run if name not in ("seed", "out")}


def refuse_other_differences(configs: list[Config]) -> None:
    """Raises unless they can share a program."""
    first, *others = map(shared_settings, configs) if len(configs) > 1 else [{}]
    for other in others:
        for name in first | other:
            if first.get(name) is not other.get(name) and repr(first.get(name)) != repr(other.get(name)):
                raise OribiError(
                    f"The runs differ in {name.removeprefix('run.')}, but those of one compiled program may differ "
                    "only in their seeds and in the values of float settings. Train them apart, or use oribi sweep."
                )

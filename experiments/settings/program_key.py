"""Which runs can be trained together in one compiled program."""

from collections.abc import Container, Hashable
from pathlib import Path
from typing import Any

from oribi.experiments.settings.owners import Config
from oribi.runtime.steering import float_names, structure_of

# The env's settings count through its record, since a resumed run may leave them out.
OF_THE_ENV = ("env_kwargs", "wrappers", "backend", "atari_protocol", "observe_as")
_OF_EACH_RUN = ("seed", "out", "init_from", "init_checkpoint", "init_partial")


def program_key(config: Config, env: Any, fixed_floats: Container[str] = ()) -> Hashable:
    """Resolved runs with equal keys differ only in their seeds, folders, first weights and traced float settings.

    `env` describes the env and its spaces, and `fixed_floats` names the float settings that the program builds in.
    """
    agent = config.agent
    traced = [name for name in float_names(agent) if name not in fixed_floats]
    settings = {name: "traced" if name in traced else getattr(agent, name) for name in type(agent).model_fields}
    run = {name: value for name, value in config.run if name not in OF_THE_ENV + _OF_EACH_RUN}
    return type(agent), structure_of(agent), as_key([settings, dict(config.network), run, env])


def as_key(value: Any) -> Hashable:
    """Plain data is compared by value, and any other object by identity."""
    if isinstance(value, dict):
        return tuple((name, as_key(entry)) for name, entry in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(as_key, value))
    return repr(value) if isinstance(value, str | int | float | Path | None) else id(value)

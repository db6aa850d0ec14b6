"""Values for the settings that a user leaves out: a TOML file for each preset, with a flat table for each agent.

Exactly one table applies to a run, and it holds settings of the run, the agent and the network side by side. It is
named after the agent's class, or else after the nearest class that it inherits from. A table whose name goes on with
"with memory" or "without images" takes its place for such runs.
"""

import importlib.resources
import tomllib
from typing import Any

from oribi.agents import Agent
from oribi.envs.source import EnvSource
from oribi.errors import OribiError, suggestion
from oribi.specs import Leaf, Spec
from oribi.trees import leaves

_FILES = importlib.resources.files(__name__)
PRESETS = sorted(file.name.removesuffix(".toml") for file in _FILES.iterdir() if file.name.endswith(".toml"))


def env_family(source: EnvSource, spec: Spec) -> str:
    """The preset that an env gets unless the user names one."""
    roles = {leaf.role for leaf in leaves(spec.observation)}
    if "image" in roles:
        return "atari" if source.atari_protocol else "pixels"
    if "grid" in roles:
        return "grid"
    if any(_is_planes(leaf) for leaf in leaves(spec.observation)):
        return "planes"
    if spec.continuous_size >= 3:
        return "locomotion"
    return "control" if spec.continuous_size else "vector"


def _is_planes(leaf: Leaf) -> bool:
    """Whether it is a small board with a channel of floats from 0 to 1 for each kind of thing, as in MinAtar."""
    return leaf.role == "vector" and len(leaf.shape) == 3 and (leaf.low.min(), leaf.high.max()) == (0, 1)


def read_preset(name: str) -> dict[str, dict[str, Any]]:
    """All its tables, by name."""
    if name not in PRESETS:
        raise OribiError(f"There is no preset {name!r}.{suggestion(name, PRESETS)} Choose from {', '.join(PRESETS)}.")
    return tomllib.loads(_FILES.joinpath(f"{name}.toml").read_text(encoding="utf-8"))


def preset_table(name: str, agent: type[Agent], *, memory: bool = False, images: bool = True) -> dict[str, Any]:
    """The table that applies to such an agent, with or without a memory and an image to look at."""
    tables = read_preset(name)
    title = next(kind.__name__ for kind in agent.__mro__ if is_built_in(kind) and kind.__name__ in tables)
    for applies, variant in ((memory, f"{title} with memory"), (not images, f"{title} without images")):
        if applies and variant in tables:
            return tables[variant]
    return tables[title]


def usual_activation(name: str, table: dict[str, Any], normalize_layers: bool) -> dict[str, Any]:
    """The activation that a preset pairs with such layers, as settings: that of `table`, or else another agent's."""
    tables = (table, *read_preset(name).values())
    alike = next((each for each in tables if each.get("normalize_layers", False) == normalize_layers), table)
    return {"activation": alike["activation"]} if "activation" in alike else {}


def is_built_in(kind: type) -> bool:
    """Whether the class is Oribi's own. A user's may have the same name."""
    return kind.__module__.startswith("oribi.")

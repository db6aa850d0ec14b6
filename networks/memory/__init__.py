"""The kinds of memory. A new one is a file here, and a line in `MEMORIES`."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn

from oribi.networks.cells import Gru, Lstm
from oribi.networks.memory.attention import Attention
from oribi.networks.memory.interface import NoMemory, TowerMemory
from oribi.networks.memory.linear import LinearRecurrence
from oribi.networks.memory.scanned import ProjectedCell, ScannedCell
from oribi.networks.memory.sequence import Memory, SequenceMemory


class Kind(NamedTuple):
    """A built-in memory."""

    make: Callable[..., nn.Module | None]
    settings: tuple[str, ...]  # those of `Network` that it is made from, in order


MEMORIES = {
    "none": Kind(lambda: None, ()),
    "lstm": Kind(Lstm, ("memory_size",)),
    "gru": Kind(Gru, ("memory_size",)),
    "attention": Kind(Attention, ("memory_size", "memory_window", "memory_layers")),
    "linear": Kind(LinearRecurrence, ("memory_size", "memory_layers")),
}


def make_memory(settings: dict[str, object]) -> TowerMemory:
    """The memory that a network's settings name."""
    module = settings["memory"]
    if isinstance(module, str):
        kind = MEMORIES[module]
        module = kind.make(*(settings[name] for name in kind.settings))
    if not isinstance(module, nn.Module):
        return NoMemory()
    if isinstance(module, Memory):
        return SequenceMemory(module)
    return ProjectedCell(module) if isinstance(module, Lstm | Gru) else ScannedCell(module)

"""The kinds of memory. A new one is a file here, and a line in `MEMORIES`."""

from collections.abc import Callable

import flax.linen as nn

from oribi.networks.cells import Gru, Lstm
from oribi.networks.memory.interface import Memory, NoMemory
from oribi.networks.memory.scanned import ProjectedCell, ScannedCell

# By the name in `Network.memory`, from `Network.memory_size`.
MEMORIES: dict[str, Callable[[int], Memory]] = {
    "none": lambda size: NoMemory(),
    "lstm": lambda size: ProjectedCell(Lstm(size)),
    "gru": lambda size: ProjectedCell(Gru(size)),
}


def make_memory(memory: str | nn.Module, size: int) -> Memory:
    """The memory that a network's settings name."""
    if isinstance(memory, str):
        return MEMORIES[memory](size)
    # The built-in cells need their projection even when they are passed as modules.
    return ProjectedCell(memory) if isinstance(memory, Lstm | Gru) else ScannedCell(memory)

"""What is checked of every run before any env steps."""

import math
import numbers

import jax

from oribi.agents import Agent
from oribi.errors import OribiError, format_bytes
from oribi.runtime.batching.source import MOST_UPDATES_AT_ONCE
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.machine import available_memory
from oribi.trees import Tree


def checked_passes(agent: Agent) -> tuple[int, int]:
    """The agent's epochs and minibatches. Raises unless they are two counts."""
    passes = agent.passes()
    if len(passes) != 2 or not all(isinstance(count, numbers.Integral) and count >= 1 for count in passes):
        raise OribiError(f"{type(agent).__name__}.passes returned {passes}. Return (epochs, minibatches), each from 1.")
    return passes


def check_agent(agent: Agent, layout: Layout) -> None:
    """Raises if the agent's passes or its replay cannot be served."""
    epochs, minibatches = checked_passes(agent)
    if epochs * minibatches > MOST_UPDATES_AT_ONCE:
        raise OribiError(f"{epochs:,} epochs of {minibatches:,} minibatches are over {MOST_UPDATES_AT_ONCE:,} updates.")
    if minibatches > layout.batch_size:
        raise OribiError(
            f"{minibatches} minibatches need as many unrolls on each host, but batch_size is "
            f"{agent.batch_size}. Raise batch_size or lower minibatches."
        )
    if agent.stale_gradients and agent.replay():
        raise OribiError(
            f"{type(agent).__name__} has both replay() and stale_gradients, but replay does not keep the "
            "parameters that acted. Leave out one of them."
        )


def count_bytes(tree: Tree) -> int:
    """Of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def check_memory(memory_use: dict[str, int], on_devices: int | None = None) -> None:
    """Raises if these bytes exceed the host's memory, or the `on_devices` bytes of the devices that will hold them.

    The estimate leaves out the libraries, the envs and the network's activations.
    """
    available, kind = available_memory(), "memory"
    if on_devices is not None and on_devices < available:
        available, kind = on_devices, "device memory"
    if sum(memory_use.values()) > available:
        largest = max(memory_use, key=memory_use.__getitem__)
        size = memory_use[largest]
        remedy = (
            "replay_capacity" if largest == "replay" else "num_envs, batch_size, unroll_length or the network's size"
        )
        raise OribiError(
            f"This run needs {format_bytes(size)} ({size:,} bytes) for {largest}, "
            f"but {format_bytes(available)} of {kind} is available. Lower {remedy}."
        )

"""What is checked of every run before any env steps."""

import math
import numbers
from collections.abc import Callable

import jax

from oribi.agents import Agent
from oribi.errors import OribiError, format_bytes
from oribi.runtime.batching.source import MOST_UPDATES_AT_ONCE
from oribi.runtime.blame import blaming
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.machine import available_memory
from oribi.runtime.monitoring.progress import ZERO_CLOCK, Clock
from oribi.runtime.steering import find_traceable, float_names, with_settings
from oribi.trees import Tree
from oribi.waiting import Result


def trace_with_settings(agent: Agent, trace: Callable[[Clock], Result]) -> tuple[list[str], Result]:
    """Traces with as many of the agent's float settings on the clock as its code can take, and names those."""
    traced = float_names(agent)
    try:
        return traced, trace(with_settings(ZERO_CLOCK, agent, traced))
    except Exception:
        with blaming(agent):
            trace(ZERO_CLOCK)  # If it fails with plain numbers too, the fault is another.
            traced = find_traceable(agent, trace)
            return traced, trace(with_settings(ZERO_CLOCK, agent, traced))


def check_agent(agent: Agent, layout: Layout) -> None:
    """Raises if its passes or its replay cannot be served."""
    passes = agent.passes()
    if len(passes) != 2 or not all(isinstance(count, numbers.Integral) and count >= 1 for count in passes):
        raise OribiError(f"{type(agent).__name__}.passes returned {passes}. Return (epochs, minibatches), each from 1.")
    epochs, minibatches = passes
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


def check_memory(memory_use: dict[str, int]) -> None:
    """The estimate leaves out the libraries, the envs and the network's activations."""
    available = available_memory()
    if sum(memory_use.values()) > available:
        largest = max(memory_use, key=memory_use.__getitem__)
        size = memory_use[largest]
        remedy = (
            "replay_capacity" if largest == "replay" else "num_envs, batch_size, unroll_length or the network's size"
        )
        raise OribiError(
            f"This run needs {format_bytes(size)} ({size:,} bytes) for {largest}, "
            f"but {format_bytes(available)} of memory is available. Lower {remedy}."
        )

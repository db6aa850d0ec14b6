"""Choosing a run's components and checking all that can be checked before any env steps."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator

import jax

from oribi.agents import Agent
from oribi.agents.replay.sizes import ReplaySizes
from oribi.envs.source import EnvSource
from oribi.errors import OribiError, format_bytes
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.acting.act import Act, compile_act, trace_act
from oribi.runtime.acting.actor_threads import ActorThreads
from oribi.runtime.acting.collector import Collector
from oribi.runtime.acting.recipe import plan_actors
from oribi.runtime.batching.mixed import MixedSource
from oribi.runtime.batching.queue import QueueSource
from oribi.runtime.batching.replay import ReplaySource
from oribi.runtime.batching.source import MOST_UPDATES_AT_ONCE, BatchSource
from oribi.runtime.blame import blaming
from oribi.runtime.component import Component
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.hardware.machine import available_memory
from oribi.runtime.learning.learner import Learner
from oribi.runtime.monitoring.env_monitor import EnvMonitor
from oribi.runtime.monitoring.episodes import Episodes
from oribi.runtime.monitoring.progress import ZERO_CLOCK, Clock, Progress
from oribi.runtime.settings import RuntimeSettings
from oribi.runtime.steering import Steering, agent_at, find_traceable, float_names, with_settings
from oribi.steps import Trajectory
from oribi.trees import Tree


@dataclasses.dataclass(frozen=True)
class Components:
    """The stateful parts of a run on one host."""

    progress: Progress
    episodes: Episodes
    env_monitor: EnvMonitor
    learner: Learner
    batch_source: BatchSource
    collector: Collector
    steering: Steering

    def __iter__(self) -> Iterator[Component]:
        return iter(vars(self).values())


def assemble(
    agent: Agent, model: BuiltModel, source: EnvSource, layout: Layout, settings: RuntimeSettings
) -> tuple[Components, dict[str, int]]:
    """Traces the agent. Returns the components, none of them started, and the bytes that they will need.

    Memory is checked whenever more is known of it, because each step of tracing makes larger blank arrays.
    """
    first = agent_at(agent, 0)
    _check_passes(first, layout)
    if first.stale_gradients and first.replay():
        raise OribiError(
            f"{type(agent).__name__} has both replay() and stale_gradients, but replay does not keep the "
            "parameters that acted. Leave out one of them."
        )
    one_step = _bytes(model.spec.blank_step(1))
    _check_memory({"learner state": _bytes(model.param_shapes), "unrolls and batches": one_step * layout.num_envs})
    act = compile_act(first, model)
    trace = functools.partial(_trace, first, model, act, layout, settings)
    traced = float_names(first)
    try:
        batch_source, learner, memory_use = trace(with_settings(ZERO_CLOCK, first, traced))
    except Exception:
        with blaming(agent):
            trace(ZERO_CLOCK)  # If it fails with plain numbers too, the fault is another.
            traced = find_traceable(first, trace)
            batch_source, learner, memory_use = trace(with_settings(ZERO_CLOCK, first, traced))
    recipes = plan_actors(source, model, layout, settings, batch_source.unroll_length)
    kept_in = batch_source.block_size if batch_source.fresh else None
    recipes = [dataclasses.replace(recipe, block_size=kept_in) for recipe in recipes]
    progress = Progress(settings.steps)
    components = Components(
        progress,
        Episodes(layout.num_envs, model.spec.tasks),
        EnvMonitor(settings.info_keys, settings.max_restarts),
        learner,
        batch_source,
        ActorThreads(recipes, layout.placement.actors, act, settings),
        Steering(agent, traced, progress),
    )
    return components, memory_use


def _trace(
    agent: Agent, model: BuiltModel, act: Act, layout: Layout, settings: RuntimeSettings, clock: Clock
) -> tuple[BatchSource, Learner, dict[str, int]]:
    blank = trace_act(act, model, len(layout.actor_envs[0]), clock)
    batch_source = _choose_batch_source(agent, model, blank, layout, settings, clock)
    memory_use = {"unrolls and batches": _bytes_in_flight(blank, batch_source, layout, settings.lag)}
    memory_use |= batch_source.memory_use
    _check_memory(memory_use)
    blank_batch = trajectories.stretch(
        blank, batch_source.batch_length, layout.batch_size * batch_source.batches_at_once
    )
    if batch_source.block_size:
        blank_batch = trajectories.in_blocks(blank_batch, batch_source.block_size)
    learner = Learner(agent, model, layout, blank_batch, clock, fresh_batches=batch_source.fresh, jit=settings.jit)
    memory_use = {"learner state": _bytes(learner.state_shapes)} | memory_use
    _check_memory(memory_use)
    return batch_source, learner, memory_use


def _choose_batch_source(
    agent: Agent, model: BuiltModel, blank: Trajectory, layout: Layout, settings: RuntimeSettings, clock: Clock
) -> BatchSource:
    replay = agent.replay()
    if replay is None:
        return QueueSource(agent, layout)
    sizes = ReplaySizes(replay, agent.unroll_length, model.spec, blank, layout.num_envs, layout.hosts.count)
    kind = ReplaySource if replay.fraction is None else MixedSource
    return kind(agent, sizes, layout, settings.steps, clock)


def _check_passes(agent: Agent, layout: Layout) -> None:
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


def _bytes_in_flight(blank: Trajectory, batch_source: BatchSource, layout: Layout, lag: int) -> int:
    per_step = _bytes(blank) - _bytes(blank.steps) // 2  # The blank unroll has two steps.
    in_unrolls = (lag + 2) * layout.num_envs * (batch_source.unroll_length + 1)
    in_batches = 2 * layout.batch_size * batch_source.batches_at_once * (batch_source.batch_length + 1)
    return per_step * (in_unrolls + in_batches)


def _bytes(tree: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _check_memory(memory_use: dict[str, int]) -> None:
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

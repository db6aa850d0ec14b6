"""Choosing the components of a run with actors, and checking all that can be checked before any env steps."""

import dataclasses
import functools

from oribi.agents import Agent
from oribi.agents.replay.sizes import ReplaySizes
from oribi.envs.source import EnvSource
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.acting.act import Act, compile_act, trace_act
from oribi.runtime.acting.actor_threads import ActorThreads
from oribi.runtime.acting.recipe import plan_actors
from oribi.runtime.batching.mixed import MixedSource
from oribi.runtime.batching.queue import QueueSource
from oribi.runtime.batching.replay import ReplaySource
from oribi.runtime.batching.source import BatchSource
from oribi.runtime.checks import check_agent, check_memory, count_bytes
from oribi.runtime.fleet.fleet import Fleet
from oribi.runtime.float_use import trace_with_settings
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.learner import Learner
from oribi.runtime.loop import ActorLoop
from oribi.runtime.monitoring.env_monitor import EnvMonitor
from oribi.runtime.monitoring.episodes import Episodes
from oribi.runtime.monitoring.progress import Clock, Progress
from oribi.runtime.settings import RuntimeSettings
from oribi.runtime.steering import Steering, agent_at
from oribi.steps import Trajectory


def assemble(
    agent: Agent, model: BuiltModel, source: EnvSource, layout: Layout, settings: RuntimeSettings
) -> tuple[ActorLoop, dict[str, int]]:
    """Traces the agent. Returns the components, none of them started, and the bytes that they will need.

    Memory is checked whenever more is known of it, because each step of tracing makes larger blank arrays.
    """
    first = agent_at(agent, 0)
    check_agent(first, layout)
    one_step = count_bytes(model.spec.blank_step(1))
    check_memory({"learner state": count_bytes(model.param_shapes), "unrolls and batches": one_step * layout.num_envs})
    act = compile_act(first, model)
    trace = functools.partial(_trace, first, model, act, layout, settings)
    floats, (batch_source, learner, memory_use) = trace_with_settings(first, model, trace)
    recipes = plan_actors(source, model, layout, settings, batch_source.unroll_length)
    kept_in = batch_source.block_size if batch_source.fresh else None
    recipes = [dataclasses.replace(recipe, block_size=kept_in) for recipe in recipes]
    progress = Progress(settings.steps)
    components = ActorLoop(
        progress,
        Episodes(layout.num_envs, model.spec.tasks),
        EnvMonitor(settings.info_keys, settings.max_restarts),
        learner,
        Steering(agent, floats, progress),
        batch_source,
        Fleet(first, recipes, act, settings, layout.hosts)
        if settings.remote_actors
        else ActorThreads(recipes, layout.placement.actors, act, settings),
    )
    return components, memory_use


def _trace(
    agent: Agent, model: BuiltModel, act: Act, layout: Layout, settings: RuntimeSettings, clock: Clock
) -> tuple[BatchSource, Learner, dict[str, int]]:
    blank = trace_act(act, model, len(layout.actor_envs[0]), clock)
    batch_source = _choose_batch_source(agent, model, blank, layout, settings, clock)
    memory_use = {"unrolls and batches": _bytes_in_flight(blank, batch_source, layout, settings.lag)}
    memory_use |= batch_source.memory_use
    check_memory(memory_use)
    blank_batch = trajectories.stretch(
        blank, batch_source.batch_length, layout.batch_size * batch_source.batches_at_once
    )
    if batch_source.block_size:
        blank_batch = trajectories.in_blocks(blank_batch, batch_source.block_size)
    learner = Learner(agent, model, layout, blank_batch, clock, fresh_batches=batch_source.fresh, jit=settings.jit)
    memory_use = {"learner state": count_bytes(learner.state_shapes)} | memory_use
    check_memory(memory_use)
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


def _bytes_in_flight(blank: Trajectory, batch_source: BatchSource, layout: Layout, lag: int) -> int:
    per_step = count_bytes(blank) - count_bytes(blank.steps) // 2  # The blank unroll has two steps.
    in_unrolls = (lag + 2) * layout.num_envs * (batch_source.unroll_length + 1)
    in_batches = 2 * layout.batch_size * batch_source.batches_at_once * (batch_source.batch_length + 1)
    return per_step * (in_unrolls + in_batches)

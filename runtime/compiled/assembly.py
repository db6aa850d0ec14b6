"""Choosing the parts of a compiled loop, and checking all that can be checked before it runs."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.replay.sizes import ReplaySizes
from oribi.envs.source import EnvSource
from oribi.networks.built_model import BuiltModel
from oribi.runtime import checks
from oribi.runtime.acting.act import compile_act, trace_act
from oribi.runtime.compiled.acting import Acting
from oribi.runtime.compiled.batching.lanes import Lanes
from oribi.runtime.compiled.batching.queue import PureQueue
from oribi.runtime.compiled.batching.replay import PureMixed, PureReplay
from oribi.runtime.compiled.batching.source import PureSource
from oribi.runtime.compiled.devices import lay_out_lanes
from oribi.runtime.compiled.group import Group
from oribi.runtime.compiled.learner import CompiledLearner
from oribi.runtime.compiled.learning import Updating
from oribi.runtime.compiled.loop import CompiledLoop
from oribi.runtime.compiled.member import Member, Shared
from oribi.runtime.compiled.orders import room_for
from oribi.runtime.compiled.program import Program
from oribi.runtime.compiled.rounds import Rounds, blank_share
from oribi.runtime.float_use import FloatUse, trace_with_settings
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.chunks import choose_chunking
from oribi.runtime.learning.state import compile_initial_state
from oribi.runtime.monitoring.env_monitor import EnvMonitor
from oribi.runtime.monitoring.episodes import Episodes
from oribi.runtime.monitoring.progress import Clock, Progress
from oribi.runtime.settings import RuntimeSettings
from oribi.runtime.steering import Steering, agent_at
from oribi.steps import Trajectory

_STEPS_PER_CALL = 2**17  # of each run, at most. The log of a call has room for so many.

Runs = Sequence[tuple[Agent, RuntimeSettings]]


def assemble_compiled(
    runs: Runs, model: BuiltModel, source: EnvSource, hosts: Hosts
) -> tuple[Layout, list[CompiledLoop], dict[str, int]]:
    """Traces the loop for runs that have the same `program_key`, and starts nothing.

    Returns their layout, the components of each, and the bytes that they will need.
    """
    first, settings = agent_at(runs[0][0], 0), runs[0][1]
    layout, lanes = lay_out_lanes(settings, first, source, model, hosts, len(runs))
    checks.check_agent(first, layout)
    trace = functools.partial(_trace, runs, model, source, layout, lanes)
    floats, (members, memory_use) = trace_with_settings(first, model, trace)
    loops = []
    for member, (agent, _) in zip(members, runs, strict=True):
        member.steering = Steering(agent, floats, member.progress)
        parts = member.progress, member.episodes, member.env_monitor, member.learner, member.steering
        loops.append(CompiledLoop(*parts, member))
    return layout, loops, memory_use


def _trace(
    runs: Runs, model: BuiltModel, source: EnvSource, layout: Layout, lanes: Lanes, clock: Clock
) -> tuple[list[Member], dict[str, int]]:
    agent, settings = agent_at(runs[0][0], 0), runs[0][1]
    floats = FloatUse(agent, model, list(clock.settings.names), set())  # What the step reads is not known yet.
    on_devices = _device_memory(layout, len(runs))
    rounds = _make_rounds(agent, settings, model, source, layout, lanes, clock, len(runs))
    memory_use = {"replay": len(runs) * rounds.source.replay_bytes} if rounds.source.replay_bytes else {}
    checks.check_memory(memory_use, on_devices)
    shared, members = Shared(source.name, rounds, lanes, layout.hosts, jax.jit(rounds.acting.start)), []
    make_state = functools.cache(compile_initial_state)  # Seeds of one agent share it.
    for own_agent, own in runs:
        progress, monitor = Progress(own.steps), EnvMonitor(own.info_keys, own.max_restarts)
        steering = Steering(agent_at(own_agent, 0), floats, progress)
        learner = CompiledLearner(own_agent, make_state(agent_at(own_agent, 0), model))
        members.append(Member(shared, own, progress, Episodes(layout.num_envs), monitor, learner, steering))
    state = members[0].first_state(functools.partial(jax.eval_shape, shared.start_envs))
    memory_use |= {"learner state": len(runs) * checks.count_bytes(state[:2])}
    memory_use |= {
        "envs and unrolls": len(runs) * (checks.count_bytes(state.playing) + 2 * checks.count_bytes(rounds.blank_batch))
    }
    checks.check_memory(memory_use, on_devices)
    program = Program(rounds, layout, len(runs))
    program.trace(state, members[0].orders(room_for([])))
    group = Group(program, layout.hosts, settings.num_envs * rounds.source.unroll_length, rounds.most_rounds)
    for member in members:
        member.join(group)
    return members, memory_use


def _device_memory(layout: Layout, runs: int) -> int | None:
    """The bytes that the runs may take together before the fullest device is full, where the devices say."""
    each, devices = layout.placement.platform.device_memory, len(layout.placement.learner)
    return each and (each * devices if runs == 1 else each * runs // math.ceil(runs / devices))


def _make_rounds(
    agent: Agent,
    settings: RuntimeSettings,
    model: BuiltModel,
    source: EnvSource,
    layout: Layout,
    lanes: Lanes,
    clock: Clock,
    runs: int,
) -> Rounds:
    blank = trace_act(compile_act(agent, model), model, layout.num_envs, clock)
    batches = _choose_source(agent, model, blank, layout, lanes)
    devices = len(layout.placement.learner) if runs == 1 else 1
    chunking = choose_chunking(layout.placement.platform, model)
    return Rounds(
        acting=Acting(agent, model, source.stepper(settings.info_keys).conformed_to(model.spec), batches.unroll_length),
        source=batches,
        updating=Updating(agent, model, batches.fresh, batches.batches_at_once, chunking),
        setting_names=clock.settings.names if clock.settings else (),
        stale_gradients=agent.stale_gradients,
        blank_batch=blank_share(blank, batches, layout.batch_size // devices),
        envs_in_the_run=np.concatenate([lanes.envs + host * lanes.num_envs for host in range(layout.hosts.count)]),
        most_rounds=max(1, _STEPS_PER_CALL // (layout.num_envs * batches.unroll_length)),
    )


def _choose_source(agent: Agent, model: BuiltModel, blank: Trajectory, layout: Layout, lanes: Lanes) -> PureSource:
    replay = agent.replay()
    if replay is None:
        return PureQueue(agent, lanes, layout.batch_size, blank)
    sizes = ReplaySizes(replay, agent.unroll_length, model.spec, blank, layout.num_envs, layout.hosts.count)
    return (PureReplay if replay.fraction is None else PureMixed)(agent, lanes, layout.batch_size, sizes)

"""Fitting the sizes that a preset chose to those that the user chose, and to the number of hosts and devices."""

import math
from collections.abc import Container
from typing import Any

from oribi.agents import R2D2, SAC, Agent
from oribi.envs.source import EnvSource
from oribi.experiments.settings.run import RunSettings
from oribi.runtime.checks import checked_passes
from oribi.runtime.steering import agent_at


def fit_num_envs(run: RunSettings, actors: int, source: EnvSource, hosts: int, shards: int) -> int:
    """The preset's number of envs, raised until each of the user's actors has one and all shards have as many."""
    in_equal_shares = actors if hosts > 1 and run.pacing == "free" else 1
    fitted = source.fit_num_envs(run.num_envs, False)
    if source.is_one_object:
        return fitted * hosts
    unit = math.lcm(hosts * shards * in_equal_shares * source.width, source.width * max(1, len(source.tasks)))
    return _round_up(max(fitted, hosts * actors * source.width), unit)


def fit_actors(run: RunSettings, given: Container[str], source: EnvSource, hosts: int) -> RunSettings:
    """Changes the preset's actors and pacing where the user's envs, or a compiled loop, do not allow them."""
    objects, fitted = max(1, run.num_envs // (hosts * source.width)), dict[str, Any]()
    if (source.is_pure and run.jit) or run.remote_actors:
        fitted = {"actors": None} | ({} if run.remote_actors else {"pacing": "fixed"})
    elif run.actors:
        in_equal_shares = hosts > 1 and run.pacing == "free"
        possible = [
            count for count in range(1, min(run.actors, objects) + 1) if not in_equal_shares or objects % count == 0
        ]
        fitted = {"actors": possible[-1]}
    run = run.replace(**{name: value for name, value in fitted.items() if name not in given})
    if hosts > 1 and "pacing" not in given and objects % (run.remote_actors or run.actors or 1):
        return run.replace(pacing="fixed")
    return run


def fit_batches(agent: Agent, chosen: Container[str], hosts: int, shards: int) -> Agent:
    """Changes the sizes of unrolls and batches that the user has not `chosen`, where they would clash."""
    if isinstance(agent, R2D2 | SAC) and "unroll_length" not in chosen:
        spans = [value for name, value in agent if name in ("n_step", "sequence_period") and name in chosen and value]
        agent = agent.replace(unroll_length=max([agent.unroll_length, *spans]))
    _, minibatches = checked_passes(agent_at(agent, 0))
    can_lower = "minibatches" not in chosen and dict(agent).get("minibatches") == minibatches
    if "batch_size" not in chosen:
        least = agent.batch_size if can_lower else max(agent.batch_size, hosts * minibatches)
        unit = hosts * shards * (minibatches if shards > 1 and not can_lower else 1)
        agent = agent.replace(batch_size=_round_up(least, unit))
    if can_lower:
        share = max(1, agent.batch_size // (hosts * shards))
        possible = [count for count in range(1, min(minibatches, share) + 1) if shards == 1 or share % count == 0]
        agent = agent.replace(minibatches=possible[-1])
    return agent


def fit_replay(
    agent: Agent, run: RunSettings, chosen: Container[str], may_lower_envs: bool, unit: int
) -> tuple[Agent, RunSettings]:
    """Makes replay hold a sequence of each env, by a higher capacity or else by fewer envs, a multiple of `unit`."""
    replay = agent_at(agent, 0).replay()
    if replay is None or dict(agent).get("replay_capacity") != replay.capacity or replay.period < 1:
        return agent, run
    per_env = _round_up(replay.burn_in + agent.unroll_length + 1, replay.period) + replay.period
    if "replay_capacity" not in chosen:
        for_the_start = 2 * replay.min_size if "replay_min_size" in chosen else 0  # At most half is waited for.
        return agent.replace(replay_capacity=max(replay.capacity, per_env * run.num_envs, for_the_start)), run
    most_envs = replay.capacity // per_env // unit * unit
    return agent, run.replace(num_envs=most_envs) if may_lower_envs and 0 < most_envs < run.num_envs else run


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit

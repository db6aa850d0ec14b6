"""`oribi check`: everything that training would do, short of training."""

import contextlib
import time
from typing import Any

import jax
import numpy as np

from oribi.agents import Agent
from oribi.envs.batched import EnvOptions
from oribi.envs.source import env_seeds
from oribi.envs.spaces.actions import ActionDecoder
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.training.plan import make_plan
from oribi.experiments.training.summaries import describe_plan, format_rows
from oribi.networks import ActionDistribution, Network
from oribi.runtime.episodes import Episodes
from oribi.steps import Trajectory

_ENVS, _MOST_STEPS, _MOST_SECONDS = 4, 1_200, 10.0


def check(agent: Agent, env: Any, network: Network, **settings: Any) -> None:
    """Prints the plan and a random policy's return. Any fault is raised as it would be in training."""
    plan = make_plan(agent, env, network, RunSettings(**settings))
    print(describe_plan(plan), flush=True)
    blueprint, spec = plan.blueprint, plan.blueprint.model.spec
    outputs = jax.numpy.zeros((_ENVS, sum(spec.choices) + 2 * spec.continuous_size), np.float32)
    sample = jax.jit(lambda seed, mask: ActionDistribution(spec, outputs, mask).sample(jax.random.key(seed)))
    decode, episodes = ActionDecoder(spec), Episodes(_ENVS)
    options = EnvOptions(plan.settings.info_keys, timeout=plan.settings.env_timeout)
    seeds = env_seeds(range(_ENVS), plan.settings.seed)
    with contextlib.closing(blueprint.source.open(seeds, blueprint.workers, options)) as envs:
        step, steps, deadline = envs.reset(), 0, time.monotonic() + _MOST_SECONDS
        while steps < _MOST_STEPS and time.monotonic() < deadline:
            previous, step = step, envs.step(decode(np.asarray(sample(steps, step.action_mask))))
            pair = [x._replace(observation=None, previous_action=None) for x in (previous, step)]
            episodes.add(np.arange(_ENVS), Trajectory(jax.tree.map(lambda *x: np.stack(x), *pair), {}, None))
            steps += 1
    outcome = f"no episode ended in {steps:,} steps; if none ever does, give the env a time limit"
    if episodes.recent:
        score, length = np.mean(episodes.recent, axis=0)
        outcome = f"return {score:,.2f} and length {length:,.1f}, over {len(episodes.recent)} episodes"
    print(format_rows([("random policy", outcome), ("faults", f"none in {steps * _ENVS:,} steps")]))

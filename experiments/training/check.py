"""`oribi check`: everything that training would do, short of training."""

import contextlib
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent
from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.envs.source import env_seeds
from oribi.envs.spaces.actions import ActionDecoder
from oribi.experiments.logs.display import format_rows
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.training.setup import set_up
from oribi.experiments.training.summary import describe_experiment
from oribi.networks import ActionDistribution, Network
from oribi.networks.distribution import count_parameters
from oribi.runtime.monitoring.episodes import Episodes
from oribi.steps import TimeStep, Trajectory

_ENVS, _MOST_STEPS, _MOST_SECONDS = 4, 1_200, 10.0


def check(agent: Agent, env: Any, network: Network, settings: RunSettings) -> None:
    """Prints what would be trained, and a random policy's return. Any fault is raised as it would be in training."""
    experiment = set_up(agent, env, network, settings)
    print(describe_experiment(experiment), flush=True)
    settings = experiment.config.run
    seeds, options = (
        env_seeds(range(_ENVS), settings.seed),
        EnvOptions(settings.info_keys, timeout=settings.env_timeout),
    )
    with contextlib.closing(experiment.source.open(seeds, experiment.layout.workers, options)) as envs:
        episodes, steps = _play_at_random(envs)
    outcome = f"no episode ended in {steps:,} steps; if none ever does, give the env a time limit"
    if episodes.recent:
        score, length = np.mean(episodes.recent, axis=0)
        outcome = f"return {score:,.2f} and length {length:,.1f}, over {len(episodes.recent)} episodes"
    print(format_rows({"random policy": outcome, "faults": f"none in {steps * _ENVS:,} steps"}))


def _play_at_random(envs: BatchedEnv) -> tuple[Episodes, int]:
    """The games that ended, and the steps that each env took."""

    @jax.jit
    def sample(seed: int, mask: jax.Array | None) -> jax.Array:
        outputs = jnp.zeros((_ENVS, count_parameters(envs.spec)))
        return ActionDistribution(envs.spec, outputs, mask).sample(jax.random.key(seed))

    decode, episodes = ActionDecoder(envs.spec), Episodes(_ENVS)
    step, steps, deadline = envs.reset(), 0, time.monotonic() + _MOST_SECONDS
    while steps < _MOST_STEPS and time.monotonic() < deadline:
        following = envs.step(decode(np.asarray(sample(steps, step.action_mask))))
        episodes.add(np.arange(_ENVS), _transition(step, following))
        step, steps = following, steps + 1
    return episodes, steps


def _transition(*steps: TimeStep) -> Trajectory:
    """Two steps as a trajectory, with only what scores need."""
    bare = [step._replace(observation=None, previous_action=None) for step in steps]
    return Trajectory(jax.tree.map(lambda *arrays: np.stack(arrays), *bare), {}, None)

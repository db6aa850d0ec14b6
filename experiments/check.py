"""`oribi check`: sets a run up as training would, and steps its env with random actions."""

import contextlib
import itertools
import logging
import math
import time
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from oribi.envs.actions import ActionDecoder
from oribi.envs.batched import BatchedEnv, EnvOptions, env_seeds
from oribi.experiments.config import Config
from oribi.experiments.loggers import format_rows
from oribi.experiments.setup import Experiment, set_up_runs
from oribi.experiments.start import describe_experiment
from oribi.runtime.episodes import Episode, EpisodeTracker
from oribi.types import TimeStep, Trajectory

_ENVS, _MOST_STEPS, _MOST_SECONDS = 4, 1_200, 10.0
_log = logging.getLogger("oribi")


def check(config: Config, env: Any) -> None:
    """Prints what would be trained, and a random policy's return. Any fault is raised as it would be in training."""
    (experiment,) = set_up_runs([config], env)
    print(describe_experiment(experiment), flush=True)
    tasks = experiment.model.spec.tasks
    with _opened(experiment) as envs:
        episodes, outcomes = _play_at_random(envs)
        for warning in envs.take_events().warnings:
            _log.warning(warning)
    steps = len(outcomes) - 1
    by_task = {f"random policy on {task}": ended for task, ended in episodes.recent_by_task.items()}
    by_label = by_task or {"random policy": episodes.recent}
    rows = {label: _describe(list(ended), steps) for label, ended in by_label.items()}
    rows["faults"] = f"none in {steps * len(outcomes[0]):,} steps"
    if unmoved := _tasks_that_ignore_actions(experiment, outcomes):
        where = f" in {', '.join(tasks[task] for task in unmoved)}" if tasks else ""
        rows["faults"] = (
            f"the actions have no effect{where}: other random actions led to the very same observations and rewards "
            f"for {steps:,} steps. See that step uses its action, and that the action space says what step expects"
        )
    print(format_rows(rows))


@contextlib.contextmanager
def _opened(experiment: Experiment) -> Iterator[BatchedEnv]:
    """Opens a few envs that cover every task, with the same seeds each time."""
    source, settings = experiment.source, experiment.config.run
    objects = max(1 if source.is_one_object else _ENVS // source.width, len(source.tasks), 1)
    seeds = env_seeds(range(objects * source.width), settings.seed)
    options = EnvOptions(settings.info_keys, timeout=settings.env_timeout, from_any_thread=False)
    with contextlib.closing(source.open(seeds, experiment.layout.workers, options)) as envs:
        envs.conform_to(experiment.model.spec)
        yield envs


def _describe(episodes: list[Episode], steps: int) -> str:
    if not episodes:
        return f"no episode ended in {steps:,} steps; if none ever does, give the env a time limit"
    mean_return, length = np.mean(episodes, axis=0)
    return f"return {mean_return:,.2f} and length {length:,.1f}, over {len(episodes)} episodes"


def _play_at_random(envs: BatchedEnv) -> tuple[EpisodeTracker, list[list[int]]]:
    """Steps the envs at random. Returns the episodes that ended, and the outcome of each step."""
    episodes, deadline = EpisodeTracker(envs.num_envs, envs.spec.tasks), math.inf
    steps = _random_steps(envs, seed=0)
    previous = next(steps)
    outcomes = [_outcome(previous)]
    for step in itertools.islice(steps, _MOST_STEPS):
        episodes.add(np.arange(envs.num_envs), _transition(previous, step))
        outcomes.append(_outcome(step))
        previous = step
        deadline = min(deadline, time.monotonic() + _MOST_SECONDS)  # The first step may compile, so it is not counted.
        if time.monotonic() > deadline:
            break
    return episodes, outcomes


def _tasks_that_ignore_actions(experiment: Experiment, outcomes: list[list[int]]) -> list[int]:
    """The tasks whose outcomes stay the same when the envs are played again with other random actions."""
    with _opened(experiment) as envs:
        unmoved = set(range(len(envs.spec.tasks) or 1))
        for before, step in zip(outcomes, _random_steps(envs, seed=1), strict=False):
            tasks = np.zeros(envs.num_envs, int) if step.task is None else step.task
            unmoved -= set(tasks[np.not_equal(before, _outcome(step))].tolist())
            if not unmoved:
                break
    return sorted(unmoved)


def _random_steps(envs: BatchedEnv, seed: int) -> Iterator[TimeStep]:
    """Yields a reset, and then endless steps with actions that are drawn uniformly from the legal ones."""
    random, decode, spec = np.random.default_rng(seed), ActionDecoder(envs.spec), envs.spec
    edges = np.cumsum((0, *spec.choices))
    step = envs.reset()
    while True:
        yield step
        scores = random.random((envs.num_envs, edges[-1])) + (0 if step.action_mask is None else step.action_mask)
        choices = [scores[:, begin:end].argmax(1) for begin, end in itertools.pairwise(edges)]
        values = random.normal(size=(envs.num_envs, spec.continuous_size))
        step = envs.step(decode(np.column_stack([*choices, values]).astype(np.float32)))


def _outcome(step: TimeStep) -> list[int]:
    """For each env, a checksum of the step apart from the action that led to it."""
    shown = jax.tree.leaves(step._replace(previous_action=None))
    return [zlib.crc32(b"".join(array[row].tobytes() for array in shown)) for row in range(len(step.reward))]


def _transition(*steps: TimeStep) -> Trajectory:
    """Two steps as a trajectory, with only what the episode tracker needs."""
    bare = [step._replace(observation=None, previous_action=None) for step in steps]
    return Trajectory(jax.tree.map(lambda *arrays: np.stack(arrays), *bare), {}, None)

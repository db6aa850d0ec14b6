"""The public way to evaluate a policy."""

import contextlib
import logging
from typing import Any, Unpack

from oribi.envs.batched import EnvOptions
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments.evaluation.arena import Arena, isolated_envs
from oribi.experiments.evaluation.games import Evaluation
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.settings.keywords import EvaluationKeywords
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage.training_env import TrainingEnv
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.serving.player import TrainedModel
from oribi.runtime.serving.policy import Policy, trained_model_of

_LIMITS = ("num_envs", "workers", "max_restarts", "env_timeout", "evaluate_every", "evaluation_episodes")
_log = logging.getLogger("oribi")


def evaluate(policy: Policy, env: Any, episodes: int = 20, **settings: Unpack[EvaluationKeywords]) -> Evaluation:
    """Plays whole episodes. It leaves the policy's own memory as it is.

    Args:
        policy: from `run.policy`, `trainer.policy` or `oribi.load`.
        env: named as for `train`. Its spaces must be those of training, apart from the bounds of a Box. It gets the
            wrappers of training and, if it is the env of training, the `env_kwargs` too.
        episodes: the number of episodes, on each task.
        **settings: such as `greedy`, `seed`, `info_keys` and `video`. docs/settings.md explains each.

    Returns:
        Each episode's raw return and length.
    """
    if not isinstance(policy, Policy):
        raise OribiError(f"evaluate needs a policy, such as run.policy or oribi.load(folder), but got {policy!r}.")
    options = EvaluationSettings(episodes=episodes, **settings)  # type: ignore[arg-type]
    return evaluate_model(trained_model_of(policy), env, options)


def evaluate_model(trained: TrainedModel, env: Any, options: EvaluationSettings) -> Evaluation:
    """`evaluate`, with settings that are validated already."""
    source, is_own_env = trained.env.source_for(
        env, options.env_kwargs, options.wrappers, options.backend, options.atari_protocol
    )
    with contextlib.closing(make_arena(trained, source, is_own_env, options)) as arena:
        evaluation = arena.play(trained)
    for key, values in evaluation.info.items():
        if not values:
            _log.warning(f"info_keys names {key!r}, but no step's info had that key.")
    return evaluation


def make_arena(trained: TrainedModel, source: EnvSource, is_own_env: bool, options: EvaluationSettings) -> Arena:
    """The envs for a model to play on, which run as those of training did. They open when they are first used."""
    training: TrainingEnv = trained.env
    source = source.for_policy(trained.model.spec)
    run = RunSettings(**{name: value for name, value in training.record.run.items() if name in _LIMITS})
    record, workers = training.record, options.workers
    hosts, cores = (record.hardware.hosts, record.hardware.cores) if record.hardware else (1, 0)
    objects, tasks = run.num_envs // hosts // record.env.width, len(trained.model.spec.tasks) or 1
    isolated = isolated_envs(objects, cores if run.workers is None else run.workers, tasks)
    if workers is None:  # What has run in a worker once is known to be fit for it.
        is_unchanged = not options.env_kwargs and options.wrappers is None
        needs_workers = is_own_env and run.workers != 0 and (is_unchanged or isolated)
        workers = (source.default_workers if needs_workers else source.evaluation_workers)(usable_cores())
    elif isolated and workers:
        isolated = max(1, workers // (len(source.tasks) or 1))
    if isolated and not workers:  # In this process, only one env at a time is alone.
        isolated = None if run.workers is None and objects > 1 else 1  # Mere spare cores do not call for that.
    limits = EnvOptions(restart=run.max_restarts > 0, max_restarts=run.max_restarts, timeout=run.env_timeout)
    first_index = 0
    if training.may_be_running(float(trained.clock.progress)):  # An index may stand for a port or a file.
        evaluating = run.evaluation_episodes * tasks if run.evaluate_every else 0
        first_index = run.num_envs + evaluating
    return Arena(source, options, limits, workers, first_index, isolated)

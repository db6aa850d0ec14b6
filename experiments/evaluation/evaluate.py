"""The public way to evaluate a policy."""

import contextlib
import logging
from typing import Any, Unpack

from oribi.envs.batched import EnvOptions
from oribi.errors import OribiError
from oribi.experiments.evaluation.arena import Arena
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
    """Plays whole games. It leaves the policy's own memory as it is.

    Args:
        policy: from `run.policy`, `trainer.policy` or `oribi.load`.
        env: named as for `train`. Its spaces must be those of training, apart from the bounds of a Box. It gets the
            wrappers of training and, if it is the env of training, the `env_kwargs` too.
        episodes: the number of games, on each task.
        **settings: such as `greedy`, `seed`, `info_keys` and `video`. docs/settings.md explains each.

    Returns:
        Each game's raw return and length.
    """
    if not isinstance(policy, Policy):
        raise OribiError(f"evaluate needs a policy, such as run.policy or oribi.load(folder), but got {policy!r}.")
    options = EvaluationSettings(episodes=episodes, **settings)  # type: ignore[arg-type]
    return evaluate_model(trained_model_of(policy), env, options)


def evaluate_model(trained: TrainedModel, env: Any, options: EvaluationSettings) -> Evaluation:
    """`evaluate`, with settings that are validated already."""
    with contextlib.closing(make_arena(trained, env, options)) as arena:
        games = arena.play(trained)
    for key, values in games.info.items():
        if not values:
            _log.warning(f"info_keys names {key!r}, but no step's info had that key.")
    return games


def make_arena(trained: TrainedModel, env: Any, options: EvaluationSettings) -> Arena:
    """The envs for a model to play on. They open when they are first used."""
    training: TrainingEnv = trained.env
    source, is_own_env = training.source_for(
        env, options.env_kwargs, options.wrappers, options.backend, options.atari_protocol
    )
    source = source.for_policy(trained.model.spec)
    run = RunSettings(**{name: value for name, value in training.record.run.items() if name in _LIMITS})
    workers = options.workers
    if workers is None:  # What has run in a worker once is known to be fit for it.
        has_run_in_workers = is_own_env and run.workers != 0 and not options.env_kwargs and options.wrappers is None
        workers = (source.default_workers if has_run_in_workers else source.evaluation_workers)(usable_cores())
    limits = EnvOptions(restart=run.max_restarts > 0, max_restarts=run.max_restarts, timeout=run.env_timeout)
    first_index = 0
    if training.may_be_running(float(trained.clock.progress)):  # An index may stand for a port or a file.
        evaluating = run.evaluation_episodes * (len(trained.model.spec.tasks) or 1) if run.evaluate_every else 0
        first_index = run.num_envs + evaluating
    return Arena(source, options, limits, workers, first_index)

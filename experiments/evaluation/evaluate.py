"""The public way to evaluate a policy."""

import contextlib
from typing import Any, Unpack

from oribi.envs.lookup import find_env
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.experiments.evaluation.games import Evaluation, evaluation_seeds, play
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.evaluation.video import filming
from oribi.experiments.settings.keywords import EvaluationKeywords
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.serving.policy import Policy, trained_model_of


def evaluate(policy: Policy, env: Any, episodes: int = 20, **settings: Unpack[EvaluationKeywords]) -> Evaluation:
    """Plays whole games. It leaves the policy's own memory as it is.

    Args:
        policy: from `run.policy`, `trainer.policy` or `oribi.load`.
        env: named as for `train`. Its spaces must be those of training, apart from the bounds of a Box.
        episodes: the number of games.
        **settings: such as `greedy`, `seed`, `env_kwargs` and `video`. docs/settings.md explains each.

    Returns:
        Each game's raw return and length.
    """
    if not isinstance(policy, Policy):
        raise OribiError(f"evaluate needs a policy, such as run.policy or oribi.load(folder), but got {policy!r}.")
    options = EvaluationSettings(episodes=episodes, **settings)  # type: ignore[arg-type]
    trained = trained_model_of(policy)
    source = _find_source(env, options, trained.env)
    seeds, workers = evaluation_seeds(source, options.episodes, options.seed), source.evaluation_workers(usable_cores())
    envs = source.open_to_film(seeds, workers) if options.video else source.open(seeds, workers)
    with contextlib.closing(envs):
        if differences := trained.model.spec.differences(envs.spec):
            raise OribiError(f"The policy was trained for other spaces than {source.name}'s: {'; '.join(differences)}.")
        if not options.video:
            return play(trained, envs, options)
        with filming(envs, options.video, options.video_frames, options.video_fps) as film:
            return play(trained, envs, options, watch=film.shoot)


def _find_source(env: Any, options: EvaluationSettings, trained_on: dict[str, Any]) -> EnvSource:
    """The backend and the Atari protocol are those of training, unless the user names others."""
    backend = options.backend or (trained_on["backend"] if env == trained_on["name"] else "auto")
    kwargs = options.env_kwargs or {}
    return find_env(env, kwargs, backend, options.atari_protocol, usual_protocol=trained_on["atari_protocol"])

"""Evaluating stored runs on the envs that they name."""

from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.errors import OribiError
from oribi.experiments.evaluation.evaluate import evaluate_model
from oribi.experiments.evaluation.games import Evaluation
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.storage.loading import Which, open_policy
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.training_env import StoredEnv
from oribi.experiments.storage.trust import Trust
from oribi.runtime.serving.policy import trained_model_of

_NAME_THE_ENV = "Name it with --env module:Class, or call oribi.evaluate from Python."


def evaluate_run(
    folder: RunFolder,
    env: str | None,
    which: Which,
    settings: dict[str, Any],
    untrusted: Path,
    agent: type[Agent] | None = None,
) -> tuple[str, int, Evaluation]:
    """The env's name, the checkpoint's step and the result. Without `env` it is the run's own, if that is trusted."""
    env = env or trusted_env(folder, untrusted)
    policy, step = open_policy(folder, which, untrusted, agent=agent)
    return env, step, evaluate_model(trained_model_of(policy), env, EvaluationSettings(**settings))


def trusted_env(folder: RunFolder, untrusted: Path, remedy: str = _NAME_THE_ENV) -> str:
    """The name of a stored run's env, if that very env may be made from it. No code is imported from `untrusted`."""
    record = folder.read()
    try:
        StoredEnv(record, Trust.for_run(record, untrusted)).check_name()
    except OribiError as error:
        raise OribiError(f"The run's env {record.env.name} is not made from its record: {error}. {remedy}") from None
    return record.env.name

"""Evaluating stored runs on the envs that they name."""

import json
import os
from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.errors import OribiError
from oribi.experiments.evaluation.evaluate import evaluate_with
from oribi.experiments.evaluation.games import Evaluation, as_data
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.storage.loading import Which, open_policy
from oribi.experiments.storage.recording.recipes import StoredRecipe
from oribi.experiments.storage.run_folder import RunFolder, replacing
from oribi.experiments.storage.trust import check_stored_env
from oribi.process import importing_from
from oribi.runtime.serving.policy import trained_model_of

EVALUATION_FILE = "evaluation.json"
_NAME_THE_ENV = "Name it with --env module:Class, or call oribi.evaluate from Python."


def evaluate_run(
    folder: RunFolder,
    env: str | None,
    which: Which,
    settings: dict[str, Any],
    untrusted: Path,
    agent: type[Agent] | None = None,
) -> tuple[str, int, Evaluation]:
    """The env's name, the checkpoint's step and the games. Without `env` it is the run's own, if that is trusted."""
    stored = folder.read()
    if env is None:
        env = trusted_env(stored["env"]["name"], untrusted)
    policy, step = open_policy(folder, which, untrusted, agent=agent)
    return (
        env,
        step,
        evaluate_with(StoredRecipe(stored, untrusted), trained_model_of(policy), env, EvaluationSettings(**settings)),
    )


def store_evaluation(folder: RunFolder, step: int, which: Which, games: Evaluation, settings: dict[str, Any]) -> None:
    """Writes it into the run's folder for reports, in place of any earlier one."""
    resolved = EvaluationSettings(**settings)
    stored = {"step": step, "checkpoint": which, **as_data(games)}
    stored["settings"] = {name: getattr(resolved, name) for name in ("episodes", "greedy", "seed", "max_steps")}
    try:
        with replacing(folder.path / EVALUATION_FILE) as file:
            file.write(json.dumps(stored).encode() + b"\n")
    except OSError as error:
        raise OribiError(f"Cannot write {folder.path / EVALUATION_FILE}: {error.strerror}.") from None


def trusted_env(name: str, untrusted: Path, remedy: str = _NAME_THE_ENV) -> str:
    """That name of a stored run's env, if the env may be made from it. No code is imported from `untrusted`."""
    if "__main__:" in name or "<" in name:  # as in <locals> and <lambda>
        raise OribiError(f"The run's env {name} was put together in a script. {remedy}")
    try:
        with importing_from(os.getcwd()):
            check_stored_env(name, untrusted)
    except OribiError as error:
        raise OribiError(f"The run's env {name} is not made on the run's word alone: {error}. {remedy}") from None
    return name

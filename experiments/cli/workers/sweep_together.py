"""Runs of a sweep that are on one JAX env and differ only in their seeds and float settings."""

import logging
from collections.abc import Iterable

from oribi.errors import OribiError, RunFailed
from oribi.experiments.cli import train as command
from oribi.experiments.sweeps.jobs import Job, append_to_log
from oribi.experiments.training.together import train_together

_log = logging.getLogger("oribi")


def train(jobs: list[Job]) -> None:
    """Trains them in one program, or one by one if that is refused, and marks those that finish."""
    envs, configs = zip(*(command.read_run("train", job.all_words()) for job in jobs), strict=True)
    try:
        outcomes = train_together([(agent, run) for agent, _, run in configs], envs[0], configs[0].network)
        failures: Iterable[str | None] = [failure for _, failure in outcomes]
    except RunFailed as error:
        failures = [str(error)] * len(jobs)
    except OribiError as refusal:
        _log.warning(f"{refusal} The runs are tried one by one.")
        failures = map(_train_alone, jobs)
    for job, failure in zip(jobs, failures, strict=True):
        if failure:
            append_to_log(job, f"oribi: {failure}")
        else:
            job.mark_finished()


def _train_alone(job: Job) -> str | None:
    try:
        command.run(job.all_words())
    except OribiError as error:
        return str(error)
    return None

"""The process that trains the jobs of sweeps and searches: `python -m` this module with CORES ARGUMENTS...

It reads its jobs from standard input. It saves and stops when that closes, so it ends with its parent. ARGUMENTS are
those of `oribi train` for a single job, and are there for envs that read `sys.argv`.

Oribi's other modules are imported late, because JAX must not load before the cores are set.
"""

import logging
import os
import pickle
import signal
import sys
import threading
from typing import TYPE_CHECKING

from oribi.errors import OribiError, first_line
from oribi.experiments import cli

if TYPE_CHECKING:
    from oribi.experiments.jobs import Job


_log = logging.getLogger("oribi")


def train(job: "Job") -> None:
    """Trains the job in this process, and marks it as finished."""
    from oribi.experiments.cli import allocator
    from oribi.experiments.cli.train import read_run
    from oribi.experiments.jobs import refuse_edits
    from oribi.experiments.storage.run_folder import RunFolder
    from oribi.experiments.trainer import Trainer
    from oribi.settings import given_values

    refuse_edits([job])
    env, (agent, network, settings) = read_run("train", job.all_words())
    share, changes = job.stage or (1.0, {})
    allocator.tune_for_env(env, settings.backend)
    with Trainer(agent, env, network=network, **given_values(settings)) as trainer:
        floats = trainer._components.scheduler.floats  # noqa: SLF001
        if job.varied_floats and not trainer.steps and (unread := floats.unread.intersection(job.varied_floats)):
            raise OribiError(f"{min(unread)} is varied, but nothing in this run reads it. Remove it from [vary].")
        last_step = round(share * RunFolder(job.folder).read().run["steps"])
        if trainer.steps < last_step:  # It may have been stopped just as it got there.
            if changes:
                trainer.set(**changes)
            for report in trainer:
                if report["step"] >= last_step:
                    break
    job.mark_finished()


def train_bundle(jobs: "list[Job]") -> None:
    """Trains jobs on one JAX env together, or else one by one. Each that fails gets the reason in its log."""
    from oribi.experiments.cli.train import read_run
    from oribi.experiments.jobs import append_to_log
    from oribi.experiments.trainer import train_together

    envs, configs = zip(*(read_run("train", job.all_words()) for job in jobs), strict=True)
    try:
        outcomes = train_together([(agent, run) for agent, _, run in configs], envs[0], configs[0].network)
    except Exception as error:  # One run, or the size of the whole, must not cost the others.
        _log.warning(f"{_reason(error)} The runs are tried one by one.")
        outcomes = []
    for number, job in enumerate(jobs):
        try:
            if not outcomes:
                train(job)
            elif failure := outcomes[number][1]:
                raise OribiError(failure)
            else:
                job.mark_finished()
        except Exception as error:
            append_to_log(job, f"oribi: {_reason(error)}")


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, OribiError) else f"{type(error).__name__}: {first_line(error)}."


def _train_the_jobs_given() -> None:
    jobs = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    if len(jobs) > 1:
        train_bundle(jobs)
    else:
        train(jobs[0])


def _stop_with_the_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, sys.argv[1].split(",")))
    cli.prepare_process()
    cli.leave(cli.exit_code_of(_train_the_jobs_given))

"""One run of a sweep, as a program: `python -m` this with CORES FOLDER WORDS...

It saves and stops when its standard input closes, so it ends with the sweep.
"""

import importlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from oribi.experiments import cli
from oribi.experiments.sweeps.jobs import TOGETHER, Job


def train(job: Job) -> None:
    """Trains the run in this process, and marks it as finished."""
    # JAX must not load before the cores are set.
    if job.words[0] == TOGETHER:
        jobs = [Job(Path(folder), words) for folder, words in map(json.loads, job.words[1:])]
        importlib.import_module("oribi.experiments.cli.workers.sweep_together").train(jobs)
    else:
        importlib.import_module("oribi.experiments.cli.train").run(job.all_words())
        job.mark_finished()


def _stop_with_the_sweep() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(train: Callable[[Job], None]) -> None:
    """The program, with that way to train its job."""
    cores, folder, *words = sys.argv[1:]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cores.split(",")))
    cli.prepare_process()
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    cli.leave(cli.exit_code_of(lambda: train(Job(Path(folder), words))))


if __name__ == "__main__":
    main(train)

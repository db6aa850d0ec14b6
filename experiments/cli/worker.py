"""The worker process that trains the jobs of sweeps and searches: `python -m` this module with CORES ARGUMENTS...

The worker reads its jobs from standard input, as a line of JSON. It saves and stops when that input closes, so it ends
with its parent. ARGUMENTS are those of `oribi train` for a single job, and serve only envs that read `sys.argv`.
"""

import os
import signal
import sys
import threading

from oribi.experiments import cli


def _work() -> None:
    line = sys.stdin.readline()
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    from oribi.experiments.jobs import from_json, train_bundle, train_job  # JAX must not load before the cores are set.

    first, *others = from_json(line)
    if others:
        train_bundle([first, *others])
    else:
        cli.tune_allocator(first.env, first.config().run.backend)
        train_job(first)


def _stop_with_the_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, sys.argv[1].split(",")))
    cli.prepare_process()
    cli.leave(cli.exit_code_of(_work))

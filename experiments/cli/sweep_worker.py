"""One run of a sweep. As a program, it saves and stops when its standard input closes, so it ends with the sweep."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from oribi.experiments import cli

_FINISHED = ".finished"  # holds the command, so that a run whose settings were edited is not taken for finished


def train(folder: Path, words: list[str]) -> None:
    from oribi.experiments.cli import commands

    commands.run_train([*words, f"--out={folder}"])
    (folder / _FINISHED).write_text(json.dumps(words))


def is_finished(folder: Path, words: list[str]) -> bool:
    return (folder / _FINISHED).is_file() and (folder / _FINISHED).read_text() == json.dumps(words)


def _stop_with_the_sweep() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, sys.argv[1].split(",")))
    cli.prepare_process()
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    cli.leave(cli.exit_code_of(lambda: train(Path(sys.argv[2]), sys.argv[3:])))

"""The `oribi` command. It imports JAX only once it knows that a command needs it."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import oribi
from oribi.envs.backends.pool import registry
from oribi.errors import OribiError, RunFailed, suggestion
from oribi.experiments import signals
from oribi.experiments.cli import allocator

# Each has a file here with its name, and in it a function `run(words)`.
COMMANDS = {
    "train": "Train an agent. The same command resumes it.",
    "eval": "Play whole games with a run's policy, and film one.",
    "sweep": "Train agents x envs x seeds x settings from a TOML file. The same command resumes it.",
    "report": "Draw learning curves and write tables of scores for some runs, finished or not.",
    "check": "Show what training would do and step the env a little, without training.",
}
_HELP = f"""\
usage: oribi COMMAND ...

Distributed reinforcement learning in JAX: IMPALA, R2D2, A3C and PPO.

commands:
{"".join(f"  {name:<8}{text}{os.linesep}" for name, text in COMMANDS.items())}
examples:
  oribi train impala --env CartPole-v1 --steps 500_000 --out runs/cartpole
  oribi eval runs/cartpole --episodes 20 --video cartpole.gif
  oribi sweep sweep.toml
  oribi report runs/sweep
  oribi train r2d2 --help

exit codes: 0 finished, 1 failed, 2 refused, 75 saved on SIGTERM or SIGUSR1, 130 saved on Ctrl-C"""


def run(words: list[str]) -> int:
    """Carries out a command line and returns its exit code."""
    if not words or words[0] in ("-h", "--help", "help", "--version"):
        print(f"oribi {oribi.__version__}" if words == ["--version"] else _HELP)
        return 0
    return exit_code_of(lambda: _dispatch(words[0], words[1:]))


def _dispatch(command: str, words: list[str]) -> None:
    if command not in COMMANDS:
        raise OribiError(f"There is no command {command!r}.{suggestion(command, COMMANDS)} See oribi --help.")
    importlib.import_module(f"{__name__}.{command}").run(words)


def exit_code_of(action: Callable[[], None]) -> int:
    """Does it, and turns a refusal, a failure or an interrupt into one line on standard error and an exit code."""
    try:
        action()
        sys.stdout.flush()
    except BrokenPipeError:  # as in `oribi sweep FILE --list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return signals.EXIT_FAILED
    except OribiError as error:
        print(f"oribi: {error}", file=sys.stderr)
        return signals.EXIT_FAILED if isinstance(error, RunFailed) else signals.EXIT_REFUSED
    except KeyboardInterrupt:
        print("oribi: interrupted.", file=sys.stderr)
        return signals.EXIT_CTRL_C
    return 0


def prepare_process() -> None:
    """Settings for the whole process, which a library has no business making."""
    signals.exit_at_once_on_stop()
    gc.set_threshold(100_000)  # Collecting often, while imports make lasting objects, costs half a second.
    allocator.keep_freed_memory()
    registry.postpone_families()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("oribi: %(message)s"))
    logging.getLogger("oribi").addHandler(handler)
    logging.getLogger("oribi").propagate = False
    sys.path.append(os.getcwd())


def main() -> None:
    """The program."""
    prepare_process()
    leave(run(sys.argv[1:]))


def leave(code: int) -> NoReturn:
    """Ends the process."""
    if code == signals.EXIT_FAILED:
        # All is saved and closed. On the way out JAX would wait for hosts that may be gone.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)

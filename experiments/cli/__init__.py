"""The `oribi` command. It imports JAX only once it knows that a command needs it."""

import contextlib
import gc
import io
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

import oribi
from oribi.errors import OribiError, RunFailed, first_line, suggestion
from oribi.experiments import signals
from oribi.experiments.terminal import say
from oribi.process import default_variable, import_from_working_directory_on_demand

COMMANDS = {
    "train": "Train an agent. The same command resumes it.",
    "eval": "Play whole games with a run's policy and film one, or score every run of a sweep.",
    "export": "Write a run's policy as an .onnx or .stablehlo file that runs without Oribi.",
    "sweep": "Train agents x envs x seeds x settings from a TOML file. The same command resumes it.",
    "search": "Find good settings within the ranges of a TOML file. The same command resumes it.",
    "report": "Draw learning curves and write tables of scores for some runs, finished or not.",
    "check": "Show what training would do and step the env a little, without training.",
    "bench": "Check that this machine's devices agree, measure their speed, and name the flags to use.",
}
# Each command is a function of its argv. Only the module of the command that runs is imported.
_FUNCTIONS = {
    "train": "oribi.experiments.cli.train:run",
    "check": "oribi.experiments.cli.check:run",
    "sweep": "oribi.experiments.cli.sweep:run",
    "search": "oribi.experiments.cli.search:run",
    # Commands that read stored runs
    "eval": "oribi.experiments.cli.policy:eval_command",
    "export": "oribi.experiments.cli.policy:export_command",
    "report": "oribi.experiments.cli.report:report_command",
    # The machine's own benchmark
    "bench": "oribi.experiments.bench.command:run",
}
_TRAINING_COMMANDS = ("train", "sweep", "search", "bench")
_HELP = f"""\
usage: oribi COMMAND ...

Distributed reinforcement learning in JAX: IMPALA, R2D2, A3C, PPO and SAC.

commands:
{"".join(f"  {name:<8}{text}{os.linesep}" for name, text in COMMANDS.items())}
examples:
  oribi train impala --env CartPole-v1 --steps 500_000 --out runs/cartpole
  oribi eval runs/cartpole --episodes 20 --video cartpole.gif
  oribi sweep sweep.toml
  oribi report runs/sweep
  oribi train r2d2 --help

exit codes: 0 finished, 1 failed, 2 refused, 75 saved on SIGTERM, SIGUSR1 or SIGHUP, 130 saved on Ctrl-C"""


def run(words: list[str]) -> int:
    """Carries out a command line and returns its exit code."""
    if not words or words[0] in ("-h", "--help", "help", "--version"):
        print(f"oribi {oribi.__version__}" if words == ["--version"] else _HELP)
        return 0
    return exit_code_of(lambda: _dispatch(words[0], words[1:]))


def _dispatch(command: str, words: list[str]) -> None:
    if command not in COMMANDS:
        raise OribiError(f"There is no command {command!r}.{suggestion(command, COMMANDS)} See oribi --help.")
    # JAX would take three quarters of a GPU's memory, which a trainer may have or need.
    frugal = default_variable("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with contextlib.nullcontext() if command in _TRAINING_COMMANDS else frugal:
        pkgutil.resolve_name(_FUNCTIONS[command])(words)


def exit_code_of(action: Callable[[], None]) -> int:
    """Does it, and turns any way of ending into at most one message on standard error and an exit code."""
    try:
        action()
        sys.stdout.flush()
    except BaseException as error:
        code, message = _explain(error)
        if message:
            say(f"oribi: {message}")
        if signals.stops_alone(error):
            _exit_at_once(code)
        return code
    return 0


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, SystemExit):  # from --help, or after a signal
        return int(error.code or 0), ""
    if isinstance(error, BrokenPipeError):  # as in `oribi sweep FILE --list | head`
        return signals.EXIT_FAILED, ""
    if isinstance(error, KeyboardInterrupt):
        return signals.EXIT_CTRL_C, "interrupted."
    if isinstance(error, OribiError):
        return signals.EXIT_FAILED if isinstance(error, RunFailed) else signals.EXIT_REFUSED, str(error)
    if isinstance(error, OSError | MemoryError | UnicodeError):  # The machine is at fault, and not the code.
        return signals.EXIT_FAILED, f"{type(error).__name__}: {first_line(error)}"
    if sys.flags.dev_mode:
        raise error
    where = traceback.extract_tb(error.__traceback__)[-1]
    return signals.EXIT_FAILED, (
        f"unexpected {type(error).__name__} at {where.filename}:{where.lineno}: {first_line(error)}. "
        "Set PYTHONDEVMODE=1 for the traceback."
    )


def prepare_process() -> None:
    """Settings for the whole process, which a library has no business making."""
    signals.exit_at_once_on_stop()
    import_from_working_directory_on_demand()
    gc.set_threshold(100_000)  # Collecting often, while imports make lasting objects, costs half a second.
    # These take a while, and a Ctrl-C before the handlers are set would end in a traceback.
    from oribi.envs import envpool_registry as registry
    from oribi.experiments.cli import allocator

    allocator.keep_freed_memory()
    registry.postpone_families()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("oribi: %(message)s"))
    logging.getLogger("oribi").addHandler(handler)
    logging.getLogger("oribi").propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal must not cost a result.


def main() -> None:
    """The program."""
    prepare_process()
    leave(run(sys.argv[1:]))


def leave(code: int) -> NoReturn:
    """Ends the process."""
    if code == signals.EXIT_FAILED:
        _exit_at_once(code)
    _flush_output()
    sys.exit(code)


def _exit_at_once(code: int) -> NoReturn:
    """All is saved and closed by now. On the usual way out, JAX would wait for hosts that may be gone."""
    _flush_output()
    os._exit(code)


def _flush_output() -> None:
    """Output that cannot be written is dropped. Python would try again as it ends, and change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

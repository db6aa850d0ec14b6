"""The program of an env worker process. It is started as a module, so the user's script is never imported again."""

import contextlib
import math
import os
import pickle
import random
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from oribi.envs.batched import EnvEvents
from oribi.envs.python.serial import STOP_SIGNALS, CloseDeadline, SerialEnvs
from oribi.errors import OribiError

_CLOSING, _CLOSED = b"closing", b"closed"  # what a worker sends before it closes each env, and after the last


def note_closing(message: bytes, deadline: CloseDeadline) -> None:
    """Moves the deadline for a closing worker's message. Both ends keep one, as either may have to end the worker."""
    if message == _CLOSING:
        deadline.note_progress()
    elif message == _CLOSED:
        deadline.note_end()


def _exit_after(parent: int, deadline: CloseDeadline) -> None:
    """Ends this process once the trainer has gone, even if an env is stuck."""
    while os.getppid() == parent:
        time.sleep(0.5)
    deadline.begin()
    while not deadline.has_passed:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


def _make_envs(connection: Connection) -> SerialEnvs:
    sys.path[:], sys.argv[:], pickled_group = connection.recv()
    group = _load(pickled_group, "the env")
    seed = next(iter(group.seeds.values()))
    random.seed(seed)
    np.random.seed(seed)
    return SerialEnvs(group)


def _load(pickled: bytes, what: str) -> Any:
    try:
        return pickle.loads(pickled)
    except (Exception, SystemExit) as error:
        raise OribiError(f"A worker process cannot load {what}: {error!r}. Try workers=0.") from None


def _call(envs: SerialEnvs, name: str, pickled_arguments: bytes) -> bytes:
    args, kwargs = _load(pickled_arguments, f"the arguments of {name}")
    results = envs.call(name, *args, **kwargs)
    try:
        return cloudpickle.dumps(results)
    except Exception as error:
        raise OribiError(f"What {name} returned cannot be sent from a worker process: {error}.") from None


def _serve(connection: Connection, envs: SerialEnvs) -> None:
    """Answers requests until it gets None.

    A request is the name of a method of the envs with its arguments. An answer is its result or its error, together
    with the envs' events.
    """
    connection.send(((envs.spec, envs.num_envs, envs.width, envs.are_players), envs.take_events()))
    for method, *arguments in iter(connection.recv, None):
        try:
            result = _call(envs, *arguments) if method == "call" else getattr(envs, method)(*arguments)
        except OribiError as error:
            result = OribiError(str(error))
        connection.send((result, envs.take_events()))


def main() -> None:
    """Runs a worker. Its arguments are the connection's file descriptor and the trainer's process id."""
    # Schedulers signal every process of a job. The trainer saves, and then asks this one to close.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    connection, deadline = Connection(int(sys.argv[1])), CloseDeadline(math.inf)
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_exit_after, args=(int(sys.argv[2]), deadline), daemon=True).start()

    def report(message: bytes) -> None:
        note_closing(message, deadline)
        with contextlib.suppress(OSError):
            connection.send_bytes(message)

    with contextlib.suppress(EOFError, ConnectionError):
        try:
            envs = _make_envs(connection)
            try:
                _serve(connection, envs)
            finally:
                envs.close(lambda: report(_CLOSING))
                report(_CLOSED)
        except OribiError as error:
            connection.send((OribiError(str(error)), EnvEvents()))
        except KeyboardInterrupt:  # Signals do not raise here, so an env did.
            sys.exit("An env raised KeyboardInterrupt.")


if __name__ == "__main__":
    main()

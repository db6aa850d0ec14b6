"""An env worker process. It is started as a module, so the user's script is never imported again."""

import contextlib
import os
import pickle
import random
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

import numpy as np

from oribi.envs.backends.python.serial import SerialEnvs
from oribi.errors import OribiError

CLOSING_SECONDS = 3.0


def _leave_with(parent: int) -> None:
    """Ends this process after its trainer, even if an env is stuck."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(CLOSING_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    sys.path[:], pickled_group = connection.recv()
    try:
        group = pickle.loads(pickled_group)
    except (Exception, SystemExit) as error:
        raise OribiError(f"A worker process cannot load the env: {error!r}. Try workers=0.") from None
    seed = next(iter(group.seeds.values()))
    random.seed(seed)
    np.random.seed(seed)
    with contextlib.closing(SerialEnvs(group)) as envs:
        connection.send(envs.spec)
        while True:
            actions = connection.recv()
            step = envs.reset() if actions is None else envs.step(actions)
            connection.send((step, envs.take_events()))


def main() -> None:
    """Its arguments are the connection's file descriptor and the trainer's process id."""
    # Schedulers signal every process of a job. The trainer saves, and then closes this connection.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_leave_with, args=(int(sys.argv[2]),), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            _serve(connection)
        except OribiError as error:
            connection.send(OribiError(str(error)))
        except KeyboardInterrupt:  # Signals do not raise here, so an env did.
            sys.exit("An env raised KeyboardInterrupt.")


if __name__ == "__main__":
    main()

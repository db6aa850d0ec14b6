"""The trainer's end of one env worker process."""

import contextlib
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

import cloudpickle

from oribi.envs.backends.python.closing import Patience
from oribi.envs.backends.python.group import EnvGroup
from oribi.envs.backends.python.worker_main import hear
from oribi.errors import OribiError

_POLL_SECONDS = 0.1
# An env that uses JAX would otherwise take three quarters of a GPU's memory, in every worker.
_OFF_THE_GPU = {"JAX_PLATFORMS": "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class WorkerLost(OribiError):
    """The process died or hung, which a new one may cure."""


def pickle_for_worker(value: Any, what: str) -> bytes:
    """`what` names the value in a refusal."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise OribiError(
            f"{what} cannot be sent to a worker process: {error}. Create such objects inside the env, or set workers=0."
        ) from None


class Worker:
    """One process and the connection to it. Its first answer describes its envs, and each later one is to a request."""

    def __init__(self, group: EnvGroup, interrupted: threading.Event) -> None:
        pickled_group = pickle_for_worker(group, group.name)
        self.group, self._interrupted = group, interrupted
        self.patience = Patience(group.options.timeout)
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-X", "faulthandler", "-P", "-m", "oribi.envs.backends.python.worker_main"]
        self._process = subprocess.Popen(
            [*command, str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that whatever the env starts can be ended with it
            env={"OMP_NUM_THREADS": "1", **os.environ, **_OFF_THE_GPU},  # The workers already fill the cores.
        )
        theirs.close()
        self.send(([*sys.path, *group.import_folders], sys.argv, pickled_group))

    def send(self, message: Any) -> None:
        """A dead worker is noticed only when its answer is due."""
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self, timeout: float = math.inf) -> Any:
        """The next answer. If that is an error, it is raised."""
        try:
            while not self._connection.poll(_POLL_SECONDS):
                if self._interrupted.is_set():
                    raise InterruptedError
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() - self._asked_at > timeout:
                    self.kill()
                    raise self._lost(f"gave no answer for {timeout:g} s (env_timeout)")
            answer = self._connection.recv()
        except InterruptedError:
            raise
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            raise self._lost(f"died with exit code {self._process.returncode}") from None
        if isinstance(answer, OribiError):
            raise answer
        return answer

    def begin_to_close(self) -> None:
        """Asks it to close its envs and end."""
        self.send(None)
        self.patience.begin()

    def is_closing(self) -> bool:
        """Whether it is still worth waiting for. This reads its answers, which would otherwise hold it up."""
        with contextlib.suppress(EOFError, OSError):
            while self._connection.poll():
                hear(self._connection.recv_bytes(), self.patience)
        return self._process.poll() is None and not self.patience.has_run_out

    def kill(self) -> None:
        """Ends it and its children."""
        if self._connection.closed:
            return
        self._connection.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _lost(self, how: str) -> WorkerLost:
        return WorkerLost(f"The worker process for {self.group.name} (envs {list(self.group.seeds)}) {how}.")


def close_workers(workers: list[Worker]) -> None:
    """Lets them all close their envs at once, and then ends what is left of them."""
    try:
        for worker in workers:
            worker.begin_to_close()
        while [worker for worker in workers if worker.is_closing()]:
            time.sleep(0.005)
    finally:
        for worker in workers:
            worker.kill()

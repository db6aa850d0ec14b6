"""Python envs spread over worker processes, which are replaced when they die or hang.

A `_Worker` is the trainer's end of one process, as a `BatchedEnv`, and `WorkerEnvs` concatenates them. The other end is
in `worker_main.py`.
"""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from oribi.envs.batched import BatchedEnv, Concatenated, EnvEvents
from oribi.envs.python.serial import POLL_SECONDS, CloseDeadline, EnvGroup, keep_replacing
from oribi.envs.python.worker_main import note_closing
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.types import TimeStep, Tree

# An env that uses JAX would otherwise take three quarters of a GPU's memory, in every worker.
_OFF_THE_GPU = {"JAX_PLATFORMS": "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class WorkerEnvs(Concatenated):
    """The objects of a group, divided evenly among up to `workers` processes."""

    def __init__(self, group: EnvGroup, workers: int) -> None:
        self._workers: list[_Worker] = []
        began, seeds = time.monotonic(), list(group.seeds.items())
        objects = math.ceil(len(seeds) / group.width)
        try:
            for share in np.array_split(np.arange(objects), min(workers, objects)):
                own_seeds = dict(seeds[share[0] * group.width : (share[-1] + 1) * group.width])
                self._workers.append(_Worker(dataclasses.replace(group, seeds=own_seeds)))
            for worker in self._workers:
                worker.spec, worker.num_envs, worker.width, worker.are_players = worker.receive()
            for worker in self._workers:  # A replacement may take ten times as long to start as these did.
                worker.start_timeout = group.options.timeout + 10 * (time.monotonic() - began)
            super().__init__(self._workers)
            self.conform_to(self.spec)
        except BaseException:
            self.close()
            raise

    def reset(self) -> TimeStep:
        pending = [worker.begin_reset() for worker in self._workers]
        return self._join([finish() for finish in pending])

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        name = str.__str__(name)  # A member of an enum would reach the workers as a reference to its class.
        arguments = _pickle_for_worker((args, kwargs), f"An argument of {name}")
        for worker in self._workers:
            worker.send(("call", name, arguments))
        answers, errors = [], []
        for worker in self._workers:  # An answer that was left unread would be taken for that of the next request.
            try:
                answers.append(worker.receive())
            except OribiError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        for worker in self._workers:  # The arguments are kept as they were sent, whatever the caller does to them.
            worker.group = worker.group.after_call(name, *pickle.loads(arguments))
        return [result for answer in answers for result in pickle.loads(answer)]

    def close(self) -> None:
        _close_workers(self._workers)


class _WorkerLost(OribiError):
    """A worker process has died or hung, which a new one may cure."""


class _Worker(BatchedEnv):
    """One worker process, or its replacement. The process first describes its envs, and then answers requests."""

    def __init__(self, group: EnvGroup) -> None:
        self.events, self._interrupted = EnvEvents(), threading.Event()
        self.start_timeout = math.inf  # for all requests but a step. The very first start may take any time.
        self._launch(group)

    def conform_to(self, spec: Spec) -> None:
        self.send(("conform_to", spec))
        self.receive()
        self.spec = spec

    def reset(self) -> TimeStep:
        return self.begin_reset()()

    def step(self, actions: Tree) -> TimeStep:
        return self.begin_step(actions)()

    def begin_reset(self) -> Callable[[], TimeStep]:
        """Starts a reset, and returns a function that finishes it."""
        self.send(("reset",))
        return lambda: self._receive_step(self.start_timeout)

    def begin_step(self, actions: Tree) -> Callable[[], TimeStep]:
        self.send(("step", actions))
        return lambda: self._receive_step(self.group.options.timeout)

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        _close_workers([self])

    def send(self, message: Any) -> None:
        """Sends a request. A dead worker is noticed only when its answer is due."""
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next answer, or raises it if it is an error. The default timeout is `start_timeout`."""
        timeout = self.start_timeout if timeout is None else timeout
        try:
            while not self._connection.poll(POLL_SECONDS):
                if self._interrupted.is_set():
                    raise InterruptedError
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() - self._asked_at > timeout:
                    self.kill()
                    raise self._lost(f"gave no answer for {timeout:g} s (env_timeout)")
            answer, events = self._connection.recv()
        except InterruptedError:
            raise
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            raise self._lost(f"died with exit code {self._process.returncode}") from None
        self.events.merge(events)
        if isinstance(answer, OribiError):
            raise answer
        return answer

    def begin_to_close(self) -> None:
        """Asks the process to close its envs and end."""
        self.send(None)
        self._deadline.begin()

    def is_closing(self) -> bool:
        """Whether the process is still worth waiting for. This reads its answers, which would otherwise hold it up."""
        with contextlib.suppress(EOFError, OSError):
            while self._connection.poll():
                note_closing(self._connection.recv_bytes(), self._deadline)
        return self._process.poll() is None and not self._deadline.has_passed

    def kill(self) -> None:
        """Ends the process and its children."""
        if self._connection.closed:
            return
        self._connection.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _launch(self, group: EnvGroup) -> None:
        pickled_group = _pickle_for_worker(group, group.name)
        self.group, self._deadline = group, CloseDeadline(group.options.timeout)
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-X", "faulthandler", "-P", "-m", "oribi.envs.python.worker_main"]
        self._process = subprocess.Popen(
            [*command, str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that whatever the env starts can be ended with it
            env={"OMP_NUM_THREADS": "1", **os.environ, **_OFF_THE_GPU},  # The workers already fill the cores.
        )
        theirs.close()
        self.send(([*sys.path, *group.import_folders], sys.argv, pickled_group))

    def _receive_step(self, timeout: float) -> TimeStep:
        try:
            step = self.receive(timeout)
        except _WorkerLost as fault:
            return keep_replacing(self._replace, fault, self.group.options, self.events)
        self._deadline.note_step(time.monotonic() - self._asked_at)
        return step

    def _replace(self) -> TimeStep:
        """The first step of a new process. No episode's end comes before it, so the old episodes are cut."""
        self.close()
        self._launch(self.group.reseeded())
        _, num_envs, *_ = self.receive()
        if num_envs != self.num_envs:
            raise OribiError(f"{self.group.name} had {self.num_envs} envs or players, and now has {num_envs}.")
        self.conform_to(self.spec)
        self.send(("reset",))
        return self.receive()

    def _lost(self, how: str) -> _WorkerLost:
        return _WorkerLost(f"The worker process for {self.group.name} (envs {list(self.group.seeds)}) {how}.")


def _close_workers(workers: list[_Worker]) -> None:
    """Lets all the workers close their envs at once, and then kills those that are left."""
    try:
        for worker in workers:
            worker.begin_to_close()
        while [worker for worker in workers if worker.is_closing()]:
            time.sleep(0.005)
    finally:
        for worker in workers:
            worker.kill()


def _pickle_for_worker(value: Any, what: str) -> bytes:
    """Pickles a value, or raises an error that calls it `what`."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise OribiError(
            f"{what} cannot be sent to a worker process: {error}. Create such objects inside the env, or set workers=0."
        ) from None

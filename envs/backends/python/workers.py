"""Python envs spread over worker processes, which are replaced when they die or hang."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

import cloudpickle
import numpy as np

from oribi.envs.backends.python.serial import EnvGroup
from oribi.envs.backends.python.worker_main import CLOSING_SECONDS
from oribi.envs.batched import BatchedEnv, EnvEvents
from oribi.errors import OribiError
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


class _WorkerLost(OribiError):
    """The process died or hung, which a new one may cure."""


class _Worker:
    """One process and the connection to it. A message of None asks for a reset, and any other is actions."""

    def __init__(self, group: EnvGroup, interrupted: threading.Event) -> None:
        try:
            pickled_group = cloudpickle.dumps(group)
        except Exception as error:
            raise OribiError(
                f"{group.name} cannot be sent to a worker process: {error}. "
                "Create such objects inside the env, or set workers=0."
            ) from None
        self.group, self._interrupted = group, interrupted
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-X", "faulthandler", "-P", "-m", "oribi.envs.backends.python.worker_main"]
        self._process = subprocess.Popen(
            [*command, str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that whatever the env starts can be ended with it
            env={"OMP_NUM_THREADS": "1", **os.environ},  # The workers already fill the cores.
        )
        theirs.close()
        self.send(([*sys.path, *group.import_folders], pickled_group))

    def send(self, message: Any) -> None:
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError):  # A dead worker is noticed when its answer is due.
            self._connection.send(message)

    def receive(self, timeout: float = float("inf")) -> Any:
        try:
            while not self._connection.poll(0.1):
                if self._interrupted.is_set():
                    raise InterruptedError
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() - self._asked_at > timeout:
                    raise self._lost(f"gave no answer for {timeout:g} s (env_timeout)")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self.end(time.monotonic() + 1)
            raise self._lost(f"died with exit code {self._process.returncode}") from None
        if isinstance(answer, OribiError):
            raise answer
        return answer

    def hang_up(self) -> None:
        self._connection.close()

    def end(self, deadline: float) -> None:
        """Lets the worker close its envs until `deadline`, then ends it and its children."""
        if self._connection.closed and self._process.returncode is not None:
            return
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _lost(self, how: str) -> _WorkerLost:
        return _WorkerLost(f"The worker process for {self.group.name} (envs {list(self.group.seeds)}) {how}.")


class WorkerEnvs(BatchedEnv):
    """The group's envs, divided evenly among up to `workers` processes."""

    def __init__(self, group: EnvGroup, workers: int) -> None:
        self.num_envs, self.events = len(group.seeds), EnvEvents()
        self._timeout = group.options.timeout
        self._interrupted = threading.Event()
        self._rows = np.array_split(np.arange(self.num_envs), min(workers, self.num_envs))
        self._workers: list[_Worker] = []
        began, seeds = time.monotonic(), list(group.seeds.items())
        try:
            for rows in self._rows:
                share = dataclasses.replace(group, seeds=dict(seeds[row] for row in rows))
                self._workers.append(_Worker(share, self._interrupted))
            self.spec, *_ = [worker.receive() for worker in self._workers]  # A first start may take any time.
        except BaseException:
            self.close()
            raise
        # A replacement may take ten times as long to start as these did.
        self._start_timeout = self._timeout + 10 * (time.monotonic() - began)

    def reset(self) -> TimeStep:
        for worker in self._workers:
            worker.send(None)
        return self._gather(self._start_timeout)

    def step(self, actions: Tree) -> TimeStep:
        for worker, rows in zip(self._workers, self._rows, strict=True):
            worker.send(map_tree(lambda batch, rows=rows: batch[rows], actions))
        return self._gather(self._timeout)

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker in self._workers:
            worker.end(deadline)

    def _gather(self, timeout: float) -> TimeStep:
        steps = []
        for position, worker in enumerate(self._workers):
            try:
                step, events = worker.receive(timeout)
            except _WorkerLost as fault:
                if not worker.group.options.restart:
                    raise
                self.events.faults.append(str(fault))
                step, events = self._replace(position)
            steps.append(step)
            self.events.merge(events)
        return map_tree(lambda *parts: np.concatenate(parts), *steps)

    def _replace(self, position: int) -> tuple[TimeStep, EnvEvents]:
        """Starts a new worker. Its envs show first steps with no end before them, so their episodes are cut."""
        old = self._workers[position]
        old.end(deadline=0)
        worker = self._workers[position] = _Worker(old.group.reseeded(), self._interrupted)
        worker.receive(self._start_timeout)
        worker.send(None)
        return worker.receive(self._start_timeout)

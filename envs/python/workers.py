"""The trainer's end of one env worker process.

Python envs spread over worker processes, which are replaced when they die or hang.
"""

import contextlib
import dataclasses
import functools
import itertools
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

from oribi.envs.batched import BatchedEnv, EnvEvents
from oribi.envs.python.serial import EnvGroup, Patience, keep_replacing
from oribi.envs.python.worker_main import hear
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.types import TimeStep, Tree, map_tree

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


class WorkerEnvs(BatchedEnv):
    """The group's objects, divided evenly among up to `workers` processes."""

    def __init__(self, group: EnvGroup, workers: int) -> None:
        self.events, self._options = EnvEvents(), group.options
        self._interrupted = threading.Event()
        self._workers: list[Worker] = []
        began, seeds = time.monotonic(), list(group.seeds.items())
        objects = math.ceil(len(seeds) / group.width)
        try:
            for share in np.array_split(np.arange(objects), min(workers, objects)):
                own_seeds = dict(seeds[share[0] * group.width : (share[-1] + 1) * group.width])
                self._workers.append(Worker(dataclasses.replace(group, seeds=own_seeds), self._interrupted))
            answers = [worker.receive() for worker in self._workers]  # A first start may take any time.
            # A replacement may take ten times as long to start as these did.
            self._start_timeout = self._options.timeout + 10 * (time.monotonic() - began)
            (spec, _, self.width, self.are_players), _ = answers[0]
            edges = [0, *itertools.accumulate(rows for (_, rows, *_), _ in answers)]
            self.num_envs, self._rows = edges[-1], [range(*pair) for pair in itertools.pairwise(edges)]
            for _, events in answers:
                self.events.merge(events)
            self.conform_to(spec)
        except BaseException:
            self.close()
            raise

    def conform_to(self, spec: Spec) -> None:
        self._ask_all("conform_to", spec)
        self.spec = spec

    def reset(self) -> TimeStep:
        for worker in self._workers:
            worker.send(("reset",))
        return self._gather(self._start_timeout)

    def step(self, actions: Tree) -> TimeStep:
        return self.begin_step(actions)()

    def begin_step(self, actions: Tree) -> Callable[[], TimeStep]:
        for worker, rows in zip(self._workers, self._rows, strict=True):
            worker.send(("step", map_tree(lambda batch, rows=rows: batch[rows.start : rows.stop], actions)))
        return functools.partial(self._gather, self._options.timeout)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        name = str.__str__(name)  # A member of an enum would reach the workers as a reference to its class.
        arguments = pickle_for_worker((args, kwargs), f"An argument of {name}")
        answers = self._ask_all("call", name, arguments)
        for worker in self._workers:  # The arguments are kept as they were sent, whatever the caller does to them.
            worker.group = worker.group.after_call(name, *pickle.loads(arguments))
        return [result for answer in answers for result in pickle.loads(answer)]

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        close_workers(self._workers)

    def _ask_all(self, *request: Any) -> list[Any]:
        """Every answer is read before any error is raised, so that none is taken for that of the next request."""
        for worker in self._workers:
            worker.send(request)
        results, errors = [], []
        for worker, rows in zip(self._workers, self._rows, strict=True):
            try:
                result, events = worker.receive(self._start_timeout)
            except OribiError as error:
                errors.append(error)
            else:
                results.append(result)
                self.events.merge(events, rows)
        if errors:
            raise errors[0]
        return results

    def _gather(self, timeout: float) -> TimeStep:
        steps, began = [], time.monotonic()
        for position, worker in enumerate(self._workers):
            try:
                step, events = worker.receive(timeout)
                worker.patience.note_step(time.monotonic() - began)
            except WorkerLost as fault:
                replace = functools.partial(self._replace, position)
                step, events = keep_replacing(replace, fault, self._options, self.events)
                began = time.monotonic()
            steps.append(step)
            self.events.merge(events, self._rows[position])
        return map_tree(lambda *parts: np.concatenate(parts), *steps)

    def _replace(self, position: int) -> tuple[TimeStep, EnvEvents]:
        """Starts a new worker. Its envs show first steps with no end before them, so their episodes are cut."""
        old = self._workers[position]
        close_workers([old])
        worker = self._workers[position] = Worker(old.group.reseeded(), self._interrupted)
        (_, rows, *_), _ = worker.receive(self._start_timeout)
        if rows != len(self._rows[position]):
            raise OribiError(
                f"{worker.group.name} had {len(self._rows[position])} envs or players, and now has {rows}."
            )
        worker.send(("conform_to", self.spec))
        worker.receive(self._start_timeout)
        worker.send(("reset",))
        return worker.receive(self._start_timeout)

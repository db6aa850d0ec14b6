"""Python envs in the trainer's own process."""

import concurrent.futures
import contextlib
import contextvars
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from oribi.envs.backends.python.closing import Patience
from oribi.envs.backends.python.group import EnvGroup
from oribi.envs.backends.python.process_state import ProcessState
from oribi.envs.backends.python.serial import SerialEnvs
from oribi.envs.batched import BatchedEnv
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree

Result = TypeVar("Result")
_POLL_SECONDS = 0.1


class LocalEnvs(BatchedEnv):
    """Envs in this process. If several threads use them, they get their own, as sqlite and OpenGL are bound to one."""

    may_hang = True

    def __init__(self, group: EnvGroup) -> None:
        self.process_state = ProcessState(next(iter(group.seeds.values())))
        self._context = contextvars.copy_context()  # NumPy keeps its handling of errors there.
        self._patience = Patience(group.options.timeout)
        self._interrupted = threading.Event()
        self._thread = _Thread() if group.options.from_any_thread else None
        self._made: list[SerialEnvs] = []  # filled in their thread, so that envs that come too late are closed too
        try:
            self._run(lambda: self._made.append(SerialEnvs(group)))
        except BaseException:
            self.close()
            raise
        self._envs = envs = self._made[0]
        self.spec, self.num_envs, self.events = envs.spec, envs.num_envs, envs.events
        self.width, self.are_players, self.frames_per_second = envs.width, envs.are_players, envs.frames_per_second

    def conform_to(self, spec: Spec) -> None:
        self._envs.conform_to(spec)
        self.spec = spec

    def reset(self) -> TimeStep:
        return self._run(self._envs.reset)

    def step(self, actions: Tree) -> TimeStep:
        began = time.monotonic()
        step = self._run(functools.partial(self._envs.step, actions))
        self._patience.note_step(time.monotonic() - began)
        return step

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._run(functools.partial(self._envs.call, name, *args, **kwargs))

    def render(self) -> np.ndarray:
        return self._run(self._envs.render)

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        def close_all() -> None:
            while self._made:
                self._made.pop().close(self._patience.note_progress)

        thread, self._thread = self._thread, None
        if thread is None:
            if self._made:
                self._call_here(close_all)
            return
        self._patience.begin()
        closed = thread.submit(functools.partial(self._call_here, close_all))
        thread.finish()
        while not _is_done(closed):
            if self._patience.has_run_out:
                return
        thread.join()

    def _run(self, function: Callable[[], Result]) -> Result:
        if self._thread is None:
            return self._call_here(function)
        outcome = self._thread.submit(functools.partial(self._call_here, function))
        while not _is_done(outcome):
            if self._interrupted.is_set():
                raise InterruptedError
        return outcome.result()

    def _call_here(self, function: Callable[[], Result]) -> Result:
        if threading.current_thread() is threading.main_thread():
            return self._context.run(self.process_state.run, function)
        return self._context.run(function)


def _is_done(outcome: concurrent.futures.Future[Any]) -> bool:
    """It waits a moment for that."""
    with contextlib.suppress(TimeoutError):
        outcome.exception(_POLL_SECONDS)
    return outcome.done()


class _Thread(threading.Thread):
    """An executor with one thread. Python would wait at exit for a ThreadPoolExecutor's, even if an env is stuck."""

    def __init__(self) -> None:
        super().__init__(name="oribi-envs", daemon=True)
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        self.start()

    def submit(self, function: Callable[[], Result]) -> concurrent.futures.Future[Result]:
        outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()
        self._jobs.put((function, outcome))
        return outcome

    def finish(self) -> None:
        self._jobs.put(None)

    def run(self) -> None:
        for function, outcome in iter(self._jobs.get, None):
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

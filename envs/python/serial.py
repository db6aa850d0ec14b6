"""What a process is told in order to make some Python envs, and how often it tries.

How long a group of envs is waited for while it closes.

The global state that envs see while the main thread steps them itself, as in an evaluation.

The user's code waits during those calls, so the state can be exchanged and put back. Envs in any other thread run
beside the user's code, and nothing global is exchanged for them.

Python envs stepped one after another. Each worker process holds one such group.

Python envs in the trainer's own process.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import math
import os
import queue
import random
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from oribi.envs.batched import BatchedEnv, EnvEvents, EnvOptions, EnvRaised, RowFault, blame, next_seed
from oribi.envs.introspection import innermost
from oribi.envs.python.adapters import Adapter, Place, adapt
from oribi.envs.python.factories import Order, own_arguments, own_copy
from oribi.envs.wrappers import Wrapper, refuse_running_statistics
from oribi.errors import OribiError, is_interruption
from oribi.process import importing_from
from oribi.specs import Spec
from oribi.types import TimeStep, Tree, map_tree

Result = TypeVar("Result")
Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method's name and its arguments
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5  # seconds between tries, for a simulator that is still shutting down


@dataclasses.dataclass(frozen=True)
class EnvGroup:
    """Objects are made until there is a row for each seed. The last may bring more rows than that."""

    name: str
    make: Callable[[Order], Any]
    seeds: dict[int, int]  # by the row's index over the whole run
    options: EnvOptions
    import_folders: tuple[str, ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    width: int = 1  # the rows of each object, if that is known
    first_copy: Spec | None = None  # as in `PythonSource`
    is_borrowed: bool = False  # whether `make` gives the user's own object, which stays open
    calls: tuple[Call, ...] = ()  # what each object is told, in order, before its first reset

    def reseeded(self) -> "EnvGroup":
        """The same envs with new seeds, so that replacements do not run into the same fault."""
        return dataclasses.replace(self, seeds={index: next_seed(seed) for index, seed in self.seeds.items()})

    def after_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "EnvGroup":
        """The same envs, whose replacements get this call too."""
        return dataclasses.replace(self, calls=(*self.calls, (name, args, kwargs)))


def keep_replacing(replace: Callable[[], Result], fault: OribiError, options: EnvOptions, events: EnvEvents) -> Result:
    """Calls `replace` until it works. Each try is one restart, which answers the fault before it."""
    if not options.restart:
        raise fault
    for failures in range(options.max_restarts):
        events.faults.append(str(fault))
        if failures:
            time.sleep(min(_FIRST_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE))
        try:
            return replace()
        except OribiError as error:
            fault = error
    raise OribiError(f"Envs have failed more than max_restarts={options.max_restarts} times. {fault}")


SECONDS_TO_BEGIN = 3.0  # A group that is in the middle of a step gets this long, and twice its longest step, to end it.
SECONDS_FOR_EACH = 20.0


class Patience:
    """Each env gets its own time, so that many slow ones all close and one that is stuck delays little."""

    def __init__(self, env_timeout: float) -> None:
        self._for_each = max(SECONDS_TO_BEGIN, min(env_timeout, SECONDS_FOR_EACH))
        self._longest_step = 0.0
        self._deadline = math.inf

    def note_step(self, seconds: float) -> None:
        """Hears how long a step took."""
        self._longest_step = max(self._longest_step, seconds)

    def begin(self) -> None:
        """Hears that the group has been asked to close, which it may have begun already."""
        if self._deadline == math.inf:
            self._deadline = time.monotonic() + min(SECONDS_TO_BEGIN + 2 * self._longest_step, self._for_each)

    def note_progress(self) -> None:
        """Hears that the group has come to its next env."""
        self._deadline = time.monotonic() + self._for_each

    def note_end(self) -> None:
        """Hears that every env has closed. A process may still be held up by a thread that one has left running."""
        self._deadline = time.monotonic() + SECONDS_TO_BEGIN

    @property
    def has_run_out(self) -> bool:
        """Whether the group counts as stuck."""
        return time.monotonic() > self._deadline


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class ProcessState:
    """Seeded global generators and a working directory, for one group of envs."""

    def __init__(self, seed: int) -> None:
        self._random_state, self._bit_generator = random.Random(seed).getstate(), np.random.MT19937()
        self._bit_generator.state = np.random.RandomState(seed).get_state(legacy=False)  # type: ignore[assignment]
        self._folder: str | None = None
        self.has_changed_process = False  # whether the envs have changed the directory or a signal's handler

    def run(self, function: Callable[[], Result]) -> Result:
        """Calls the function under this state, and puts the caller's state back. Only the main thread may call it."""
        random_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        folder, handlers = os.getcwd(), {number: signal.getsignal(number) for number in STOP_SIGNALS}
        try:
            random.setstate(self._random_state)
            np.random.set_bit_generator(self._bit_generator)  # type: ignore[attr-defined]
            if self._folder:
                os.chdir(self._folder)
            return function()
        finally:
            self._random_state = random.getstate()
            random.setstate(random_state)
            np.random.set_bit_generator(bit_generator)  # type: ignore[attr-defined]
            np.random.set_state(numpy_state)  # NumPy draws normal numbers in pairs, and the exchange drops a spare one.
            self._restore(folder, handlers)

    def _restore(self, folder: str, handlers: dict[signal.Signals, Any]) -> None:
        if os.getcwd() != folder:
            self._folder, self.has_changed_process = os.getcwd(), True
            os.chdir(folder)
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                self.has_changed_process = True
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


@dataclasses.dataclass
class _Copy:
    """One object of the group, and those that replace it."""

    order: Order
    place: Place
    env: Any = None  # as it was made
    core: Any = None  # what lay under its wrappers then
    adapter: Adapter | None = None
    steps_taken: int = 0


# Every group of this process notes its objects here, by the id of what lies under their wrappers.
_in_use: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()


class SerialEnvs(BatchedEnv):
    """Each object of the group has one row of each step, or several."""

    may_hang = True

    def __init__(self, group: EnvGroup) -> None:
        self._group = group
        self.num_envs, self.events = 0, EnvEvents()
        self._copies: list[_Copy] = []
        self._imports = contextlib.ExitStack()
        self._imports.enter_context(importing_from(*group.import_folders))
        try:
            specs = []
            while self.num_envs < len(group.seeds):
                specs.append(self._add_copy())
            self.conform_to(specs[0])
        except BaseException:
            self.close()
            raise
        first = _adapter(self._copies[0])
        self.width, self.are_players = first.width, first.are_players
        self.frames_per_second = first.metadata.get("render_fps") or self.frames_per_second

    def conform_to(self, spec: Spec) -> None:
        for copy in self._copies:
            with self._blaming(copy) as adapter:
                adapter.conform_to(spec)
        self.spec = spec

    def reset(self) -> TimeStep:
        return self._advance(lambda adapter, step: adapter.reset(step), is_step=False)

    def step(self, actions: Tree) -> TimeStep:
        return self._advance(lambda adapter, step: adapter.step(step, actions), is_step=True)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        results = []
        for copy in self._copies:
            with self._blaming(copy, f"in a call of {name}") as adapter:
                results += adapter.call(name, *own_copy((args, kwargs), copy.order.index))
        self._group = self._group.after_call(name, *own_copy((args, kwargs), 0))
        return results

    def render(self) -> np.ndarray:
        with self._blaming(self._copies[0]) as adapter:
            return adapter.render()

    def close(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """`on_progress` is called before each object is closed."""
        for copy in self._copies:
            on_progress()
            self._discard(copy)
        self._imports.close()

    def _advance(self, move: Callable[[Adapter, TimeStep], None], is_step: bool) -> TimeStep:
        step = self.spec.dummy_step(self.num_envs)
        for copy in self._copies:
            try:
                with self._blaming(copy) as adapter:
                    copy.steps_taken += is_step and not adapter.is_between_games
                    move(adapter, step)
            except EnvRaised as fault:
                replace = functools.partial(self._replace, copy, _adapter(copy).width, step)
                keep_replacing(replace, fault, self._group.options, self.events)
        return step

    def _add_copy(self) -> Spec:
        group, row = self._group, self.num_envs
        indices, seeds = list(group.seeds)[row:], list(group.seeds.values())[row:]
        place = Place(row, seeds, group.options.info_keys, self.events, group.first_copy)
        self._copies.append(_Copy(Order(indices[0] // group.width, rows=len(indices)), place))
        spec = self._start(self._copies[-1])
        self.num_envs += _adapter(self._copies[-1]).width
        return spec

    def _start(self, copy: _Copy) -> Spec:
        group, index = self._group, copy.order.index
        try:
            env = group.make(copy.order)
            core = innermost(env)
            if _in_use.setdefault(id(core), copy) is not copy:
                raise OribiError(
                    "it is the very object that another env of this process is. Each needs its own, so make the env "
                    "inside the function, as in `lambda: MyEnv()`."
                )
            copy.env, copy.core = env, core
            copy.adapter = adapt(env, [own_arguments(wrapper, index) for wrapper in group.wrappers], copy.place)
            refuse_running_statistics(copy.adapter.env)
            for name, args, kwargs in group.calls:
                copy.adapter.call(name, *own_copy((args, kwargs), index))
            return copy.adapter.start()
        except BaseException as error:
            raise blame(error, self._where(copy, error))  # noqa: B904

    def _replace(self, copy: _Copy, width: int, step: TimeStep) -> None:
        """Its rows become first steps with no end before them, so their old episodes are cut."""
        self._discard(copy)
        copy.place = dataclasses.replace(copy.place, seeds=[next_seed(seed) for seed in copy.place.seeds[:width]])
        copy.steps_taken = 0
        self._start(copy)
        rows = slice(copy.place.row, copy.place.row + width)
        map_tree(lambda batch, dummy: batch.__setitem__(rows, dummy), step, self.spec.dummy_step(width))
        with self._blaming(copy) as adapter:
            if adapter.width != width:
                raise OribiError(f"it replaces an object with {width} envs or players, but has {adapter.width}.")
            adapter.conform_to(self.spec)
            adapter.reset(step)

    def _discard(self, copy: _Copy) -> None:
        if copy.env is None:
            return
        closing = copy.adapter or copy.env
        del _in_use[id(copy.core)]
        copy.env = copy.core = copy.adapter = None
        try:
            if hasattr(closing, "close") and not self._group.is_borrowed:
                closing.close()
        except BaseException as error:  # A broken env must not keep the others from closing.
            if is_interruption(error):
                raise

    @contextlib.contextmanager
    def _blaming(self, copy: _Copy, when: str = "") -> Iterator[Adapter]:
        try:
            yield _adapter(copy)
        except BaseException as error:
            raise blame(error, self._where(copy, error, when))  # noqa: B904

    def _where(self, copy: _Copy, error: BaseException, when: str = "") -> str:
        row = f", row {error.row}" if isinstance(error, RowFault) else ""
        return f"{self._group.name} (env {copy.order.index}{row}, {when or f'step {copy.steps_taken}'})"


def _adapter(copy: _Copy) -> Adapter:
    if copy.adapter is None:
        raise OribiError("it has been closed.")
    return copy.adapter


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

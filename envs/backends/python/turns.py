"""Envs in the trainer's process take turns with its global state, and leave it as they found it."""

import contextlib
import contextvars
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Turns:
    """One group's view of the process: its global generators, seeded, and the folder that its envs moved to."""

    _floor = threading.RLock()  # held by the group whose turn it is

    def __init__(self, seed: int) -> None:
        self._generators: tuple[Any, Any] = random.Random(seed).getstate(), _as_seeded(seed)
        # NumPy draws normal numbers in pairs, and an exchange drops the spare one. Keeping it takes far longer.
        self._keeps_spare_normal = np.random.get_state(legacy=False)["has_gauss"]
        self._context = contextvars.copy_context()  # NumPy keeps its handling of errors there.
        self._folder: str | None = None
        self._is_first = True

    def take(self, function: Callable[[], Result]) -> Result:
        """Calls it in a turn of this group."""
        with Turns._floor, self._own_generators(), self._own_folder(), _keeping_signal_handlers():
            return self._context.run(function)

    @staticmethod
    def pass_over_stuck_group() -> None:
        """Lets later groups have their turns, although one will never end its own."""
        Turns._floor = threading.RLock()

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        exact = np.random.get_state(legacy=False) if self._keeps_spare_normal else None
        others = _exchange_generators(self._generators)
        try:
            yield
        finally:
            self._generators = _exchange_generators(others)
            if exact:
                np.random.set_state(exact)

    @contextlib.contextmanager
    def _own_folder(self) -> Iterator[None]:
        """Only a move in the first turn counts as the envs'. A later one may be the user's, from another thread."""
        if not (self._is_first or self._folder):
            yield
            return
        self._is_first, before = False, os.getcwd()
        try:
            os.chdir(self._folder or before)
            yield
        finally:
            self._folder = None if os.getcwd() == before else os.getcwd()
            os.chdir(before)


def _as_seeded(seed: int) -> np.random.MT19937:
    """The global generator as `np.random.seed` would leave it."""
    generator = np.random.MT19937()
    generator.state = np.random.RandomState(seed).get_state(legacy=False)  # type: ignore[assignment]
    return generator


def _exchange_generators(states: tuple[Any, Any]) -> tuple[Any, Any]:
    before = random.getstate(), np.random.get_bit_generator()  # type: ignore[attr-defined]
    random.setstate(states[0])
    np.random.set_bit_generator(states[1])  # type: ignore[attr-defined]
    return before


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """A block in which this thread's handlers for the signals that stop a run are ignored. The run saves on those."""
    install, thread = signal.signal, threading.current_thread()

    def install_unless_reserved(number: Any, handler: Any) -> Any:
        if number in STOP_SIGNALS and threading.current_thread() is thread:
            return signal.getsignal(number)
        return install(number, handler)

    signal.signal = install_unless_reserved  # type: ignore[assignment]
    try:
        yield
    finally:
        signal.signal = install

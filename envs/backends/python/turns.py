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

from oribi.process import SharedChange

Result = TypeVar("Result")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
Generators = tuple[Any, Any]  # the state of `random`, and the bit generator of `np.random`
_LONGEST_WAIT = 1.0  # seconds, for another group's turn to end
_is_in_a_turn = contextvars.ContextVar("is_in_a_turn", default=False)


class _Floor:
    """Who has the global generators: a group of envs or, between turns, the user."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: Turns | None = None
        self._users_generators: Generators = None, None
        self._users_exact_state: Any = None

    @contextlib.contextmanager
    def held_by(self, group: "Turns") -> Iterator[None]:
        """A group that holds it for too long loses it, so that an env that is stuck stops no others."""
        with self._changed:
            self._changed.wait_for(lambda: self._holder is None, _LONGEST_WAIT)
            if self._holder:
                self._holder.generators = _exchange_generators(group.generators)
            else:
                self._users_exact_state = np.random.get_state(legacy=False) if group.keeps_spare_normal else None
                self._users_generators = _exchange_generators(group.generators)
            self._holder = group
        try:
            yield
        finally:
            with self._changed:
                if self._holder is group:
                    group.generators, self._holder = _exchange_generators(self._users_generators), None
                    if self._users_exact_state:
                        np.random.set_state(self._users_exact_state)
                    self._changed.notify()


class Turns:
    """One group's view of the process: its global generators, seeded, and the folder that its envs moved to."""

    def __init__(self, seed: int) -> None:
        self.generators: Generators = random.Random(seed).getstate(), _as_seeded(seed)
        # NumPy draws normal numbers in pairs, and an exchange drops the user's spare one. Keeping it takes far longer.
        self.keeps_spare_normal = np.random.get_state(legacy=False)["has_gauss"]
        self._context = contextvars.copy_context()  # NumPy keeps its handling of errors there.
        self._context.run(_is_in_a_turn.set, True)
        self._folder: str | None = None
        self._is_first = True

    def take(self, function: Callable[[], Result]) -> Result:
        """Calls it in a turn of this group."""
        with _floor.held_by(self), self._own_folder(), _signal_handlers_kept.held():
            return self._context.run(function)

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


def _exchange_generators(states: Generators) -> Generators:
    before = random.getstate(), np.random.get_bit_generator()  # type: ignore[attr-defined]
    random.setstate(states[0])
    np.random.set_bit_generator(states[1])  # type: ignore[attr-defined]
    return before


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """A block in which envs' handlers for the signals that stop a run are ignored. The run saves on those."""
    install = signal.signal

    def install_unless_reserved(number: Any, handler: Any) -> Any:
        if number in STOP_SIGNALS and _is_in_a_turn.get():
            return signal.getsignal(number)
        return install(number, handler)

    signal.signal = install_unless_reserved  # type: ignore[assignment]
    try:
        yield
    finally:
        signal.signal = install


_floor = _Floor()
_signal_handlers_kept = SharedChange(_keeping_signal_handlers)

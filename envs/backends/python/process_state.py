"""The global state that envs see while the main thread steps them itself, as in an evaluation.

The user's code waits during those calls, so the state can be exchanged and put back. Envs in any other thread run
beside the user's code, and nothing global is exchanged for them.
"""

import os
import random
import signal
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")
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

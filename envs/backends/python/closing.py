"""How long a group of envs is waited for while it closes."""

import math
import time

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

"""Where a thread's time goes."""

import time
from collections import Counter


class Stopwatch:
    """Each lap is charged to one activity, so the activities add up to the whole."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._since = time.perf_counter()

    def lap(self, activity: str) -> None:
        now = time.perf_counter()
        self.seconds[activity] += now - self._since  # type: ignore[assignment]
        self._since = now

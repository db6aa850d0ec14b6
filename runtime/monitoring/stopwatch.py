"""Where a thread's time goes."""

import time
from collections import Counter


class Stopwatch:
    """Each lap is charged to one activity, so the activities add up to the whole."""

    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._since = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Charges the time since the last lap."""
        now = time.perf_counter()
        self._seconds[activity] += now - self._since  # type: ignore[assignment]
        self._since = now

    def skip(self) -> None:
        """Charges the time since the last lap to nothing."""
        self._since = time.perf_counter()

    def seconds(self) -> Counter[str]:
        """The time so far, by activity. Any thread may ask."""
        return Counter(dict(self._seconds))


class WaitingShare:
    """The share of time spent waiting, from one report to the next."""

    def __init__(self) -> None:
        self._reported: Counter[str] = Counter()

    def take(self, seconds: Counter[str]) -> float:
        """From the time so far, by activity."""
        spent, self._reported = seconds - self._reported, seconds
        return spent["wait"] / (spent.total() or 1)

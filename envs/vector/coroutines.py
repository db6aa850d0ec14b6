"""Functions that run side by side, and whose requests are answered together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import greenlet

from oribi.errors import OribiError


class _Result(NamedTuple):
    value: Any


def request(wish: Any) -> Any:
    """Puts the job that calls this aside, until `Coroutines.run` has an answer for it."""
    scheduler = greenlet.getcurrent().parent
    if scheduler is None:
        raise OribiError("a wrapper may step or reset one env of a batch only from its own step or reset.")
    return scheduler.switch(wish)


def _do_jobs(job: Callable[[], Any]) -> None:
    while True:
        job = request(_Result(job()))


class Coroutines:
    """It keeps its greenlets from one run to the next, because making one costs more than a wrapper's step."""

    def __init__(self) -> None:
        self._idle: list[greenlet.greenlet] = []

    def run(self, jobs: Sequence[Callable[[], Any]], serve: Callable[[dict[int, Any]], dict[int, Any]]) -> list[Any]:
        """The result of each job. `serve` gets all open requests by their job's index, and answers at least one."""
        workers, self._idle = self._idle, []  # After an error, they are in the middle of their jobs.
        if len(workers) != len(jobs) or workers[0].parent is not greenlet.getcurrent():  # Each belongs to a thread.
            workers = [greenlet.greenlet(_do_jobs) for _ in jobs]
        outcomes = [worker.switch(job) for worker, job in zip(workers, jobs, strict=True)]
        while requests := {index: wish for index, wish in enumerate(outcomes) if not isinstance(wish, _Result)}:
            for index, answer in serve(requests).items():
                outcomes[index] = workers[index].switch(answer)
        self._idle = workers
        return [outcome.value for outcome in outcomes]

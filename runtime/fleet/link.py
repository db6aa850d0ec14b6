"""The learner's end of one Ray actor, from its launch to its end. Ray never restarts it or repeats a call."""

import concurrent.futures
import contextlib
import functools
import re
import time
from typing import Any

from oribi.errors import OribiError, RunFailed, first_line
from oribi.runtime.fleet.connection import connected_ray
from oribi.runtime.fleet.node.actor_process import ActorProcess

_CLOSING_SECONDS = 10.0
_RAYS_OWN_RESOURCES = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


class ActorLost(OribiError):
    """The actor or its node died or hung, which a new one may cure."""


class Link:
    """Making one asks Ray for a place with those resources, and does not wait for it."""

    def __init__(self, resources: dict[str, float]) -> None:
        options = {keyword: resources[name] for name, keyword in _RAYS_OWN_RESOURCES.items() if name in resources}
        custom = {name: amount for name, amount in resources.items() if name not in _RAYS_OWN_RESOURCES}
        try:
            self._actor = _actor_class().options(max_concurrency=2, resources=custom, **options).remote()
        except ValueError as error:
            raise OribiError(f"Ray does not take remote_resources={resources}: {first_line(error)}") from None
        self.launched_at = time.monotonic()
        self._closing: concurrent.futures.Future[float] = concurrent.futures.Future()  # gives the deadline
        self._closed: concurrent.futures.Future[None] | None = None
        self._introduction = self._call("introduce")

    @property
    def is_placed(self) -> bool:
        """Whether the cluster has found room for it, and started its process."""
        return self._introduction.done()

    def introduction(self) -> Any:
        """Waits for a place, however long that takes, and returns what `ActorProcess.introduce` does."""
        return self._wait_for(self._introduction, None)

    def ask(self, timeout: float, method: str, *arguments: Any) -> Any:
        """Calls a method of `ActorProcess`. An error in it is raised as an OribiError."""
        return self._wait_for(self._call(method, *arguments), timeout)

    def begin_to_close(self) -> None:
        """Makes any wait for the actor raise InterruptedError, and asks it to close its envs."""
        if not self._closing.done():
            self._closing.set_result(time.monotonic() + _CLOSING_SECONDS)
            with contextlib.suppress(RunFailed):  # Without a connection, Ray has ended the actor itself.
                self._closed = self._call("close") if self.is_placed else None

    def close(self) -> None:
        """Gives it a while to close its envs, and then ends it."""
        self.begin_to_close()
        try:
            if self._closed:
                concurrent.futures.wait([self._closed], max(0.0, self._closing.result() - time.monotonic()))
        finally:
            self.kill()

    def kill(self) -> None:
        """Ends its process, or withdraws the request for a place."""
        with contextlib.suppress(RunFailed):
            connected_ray().kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> concurrent.futures.Future[Any]:
        """Unlike `ray.get`, a future can be waited for together with others."""
        connected_ray()
        return getattr(self._actor, method).remote(*arguments).future()

    def _wait_for(self, answer: concurrent.futures.Future[Any], timeout: float | None) -> Any:
        concurrent.futures.wait([answer, self._closing], timeout, concurrent.futures.FIRST_COMPLETED)
        if self._closing.done():
            raise InterruptedError
        if not answer.done():
            raise ActorLost(f"gave no answer for {timeout:g} s (remote_timeout)")
        if error := answer.exception():
            raise _explain(error) from None
        return answer.result()


@functools.cache
def _actor_class() -> Any:
    return connected_ray().remote(ActorProcess)


def _explain(error: BaseException) -> OribiError:
    exceptions = connected_ray().exceptions
    text = re.sub(r"\x1b\[\d+m", "", str(error)).strip()  # without Ray's colours
    last_line = text.rpartition("\n")[2]
    if getattr(error, "actor_init_failed", False):
        return OribiError(f"its node cannot import Oribi. Install it on every node. {last_line}")
    if isinstance(error, exceptions.RayTaskError) and not isinstance(error.cause, exceptions.RayError):
        return OribiError(str(error.cause) if isinstance(error.cause, OribiError) else f"it raised an error:\n{text}")
    first_sentence = last_line.partition(". ")[0]
    return ActorLost(f"died ({type(error).__name__}: {first_sentence[:200]})")

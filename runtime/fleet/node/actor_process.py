"""A remote actor's end: the class that Ray runs. It imports JAX only once it has said that it is there."""

import contextlib
import os
import socket
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from oribi.runtime.fleet.node.shipment import Shipment, from_bytes, to_bytes
from oribi.runtime.fleet.node.user_code import make_importable
from oribi.runtime.fleet.node.versions import Versions, installed_versions
from oribi.trees import Tree

if TYPE_CHECKING:
    from oribi.envs.batched import EnvEvents
    from oribi.runtime.acting.rollouts import Rollout
    from oribi.runtime.fleet.node.packing import PackedTrajectory
    from oribi.runtime.monitoring.progress import Clock


class Delivery(NamedTuple):
    """The answer to one call for an unroll."""

    packed: "PackedTrajectory"
    events: "EnvEvents"
    seconds: Counter[str]  # that it took, by activity


class ActorProcess:
    """Ray calls it from two threads, so that `close` can come in the middle of another method.

    The work is done in one thread of its own, because envs may be bound to theirs, as sqlite and OpenGL are.
    """

    def __init__(self) -> None:
        self._rollout: Rollout | None = None
        self._resources = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1)

    def introduce(self) -> tuple[str, Versions]:
        """The node's name, and its versions."""
        return socket.gethostname(), installed_versions()

    def open(self, shipment: Shipment, number: int, first_step: int, restarts: int, calls: list[bytes]) -> None:
        """Becomes the actor with that number, after so many before it were lost."""

        def job() -> None:
            scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="oribi-code-"))
            make_importable(shipment.sources, Path(scratch))
            os.environ.setdefault("PJRT_NPROC", str(shipment.threads))  # XLA would start one for each core of the node.
            from oribi.runtime.fleet.node.remote_acting import open_rollout

            self._rollout = open_rollout(shipment, number, first_step, restarts, calls)
            self._resources.callback(self._rollout.envs.close)

        self._thread.submit(job).result()

    def collect(self, params: Tree, clock: "Clock") -> Delivery:
        """The next unroll of every env."""
        from oribi.runtime.fleet.node.remote_acting import collect_packed

        assert self._rollout
        return Delivery(*self._thread.submit(collect_packed, self._rollout, params, clock).result())

    def call_envs(self, pickled_call: bytes) -> bytes:
        """Each env's result of an `EnvCall`."""
        assert self._rollout
        envs, (name, args, kwargs) = self._rollout.envs, from_bytes(pickled_call, "A call of the envs")
        return self._thread.submit(lambda: to_bytes(envs.call(name, *args, **kwargs), f"What {name} returned")).result()

    def close(self) -> None:
        """Cuts any unroll short, and closes the envs."""
        if self._rollout:
            self._rollout.interrupt()
        self._thread.submit(self._resources.close).result()

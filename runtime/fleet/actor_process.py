"""A remote actor's end: the class that Ray runs. It imports JAX only once it has said that it is there."""

import contextlib
import os
import socket
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from oribi.runtime.fleet.shipment import Shipment, from_bytes, to_bytes
from oribi.runtime.fleet.user_code import make_importable
from oribi.runtime.fleet.versions import Versions, installed_versions
from oribi.trees import Tree

if TYPE_CHECKING:
    from oribi.envs.batched import EnvEvents
    from oribi.runtime.acting.rollouts import Rollout
    from oribi.runtime.fleet.packing import PackedTrajectory
    from oribi.runtime.monitoring.progress import Clock


class Delivery(NamedTuple):
    """The answer to one call for an unroll."""

    packed: "PackedTrajectory"
    events: "EnvEvents"
    seconds: Counter[str]  # that it took, by activity


class ActorProcess:
    """Its methods are called one at a time, but for `close`, which may come in the middle of another."""

    def __init__(self) -> None:
        self._rollout: Rollout | None = None
        self._resources = contextlib.ExitStack()
        self._busy = threading.Lock()

    def introduce(self) -> tuple[str, Versions]:
        """The node's name, and its versions."""
        return socket.gethostname(), installed_versions()

    def open(self, shipment: Shipment, number: int, first_step: int, restarts: int, calls: list[bytes]) -> None:
        """Becomes the actor with that number, after so many before it were lost."""
        with self._busy:
            scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="oribi-code-"))
            make_importable(shipment.sources, Path(scratch))
            os.environ.setdefault("PJRT_NPROC", str(shipment.threads))  # XLA would start one for each core of the node.
            from oribi.runtime.fleet.remote_acting import open_rollout

            self._rollout = open_rollout(shipment, number, first_step, restarts, calls)
            self._resources.callback(self._rollout.envs.close)

    def collect(self, params: Tree, clock: "Clock") -> Delivery:
        """The next unroll of every env."""
        from oribi.runtime.fleet.remote_acting import collect_packed

        assert self._rollout
        with self._busy:
            return Delivery(*collect_packed(self._rollout, params, clock))

    def call_envs(self, pickled_call: bytes) -> bytes:
        """Each env's result of an `EnvCall`."""
        assert self._rollout
        with self._busy:
            name, args, kwargs = from_bytes(pickled_call, "A call of the envs")
            return to_bytes(self._rollout.envs.call(name, *args, **kwargs), f"What {name} returned")

    def close(self) -> None:
        """Cuts any unroll short, and closes the envs."""
        if self._rollout:
            self._rollout.interrupt()
        with self._busy:
            self._resources.close()

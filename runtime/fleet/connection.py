"""The learner's dealings with Ray: its connection to a cluster, its handles on actors, and the cluster's capacity.

Oribi connects only to a cluster that is already running, and never starts one. `connected` opens the connection, and
undoes what Ray changes in the process. A `RemoteActor` is the handle on one `ActorProcess`. `CapacityWatch` notices
when the cluster has no room for the actors, for which Ray itself would wait for ever.
"""

import concurrent.futures
import contextlib
import faulthandler
import functools
import importlib.util
import logging
import math
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from oribi.errors import OribiError, RunFailed, first_line
from oribi.process import SharedChange, call_watched, default_variable
from oribi.runtime.fleet.node import ActorProcess
from oribi.runtime.settings import RuntimeSettings

_CONNECTING_SECONDS, _CLOSING_SECONDS = 5.0, 10.0
_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_TO_PLACE = 30.0  # A cluster with room starts a process sooner, even when it starts many.
_RAYS_OWN_RESOURCES = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_log = logging.getLogger("oribi")
_wanted_address = ""  # of the run that opens the shared connection


def check_address(address: str | None) -> None:
    """Raises unless Ray is installed and there is a cluster to ask. It connects to nothing."""
    if importlib.util.find_spec("ray") is None:
        raise OribiError("remote_actors needs Ray. Install it with: pip install 'oribi[ray]'")
    if address is None and not _is_connected():
        raise OribiError(
            "remote_actors needs a Ray cluster, and Oribi never starts one. Set ray_address to the host:port of its "
            "head, or to 'auto' for the cluster that this machine is a node of."
        )
    if address is not None and not re.fullmatch(r"auto|[^/]+:\d{1,5}", _resolve(address)):
        named = f"RAY_ADDRESS={_resolve(address)!r}" if address == "auto" else f"ray_address={address!r}"
        raise OribiError(
            f"{named} names no running cluster. Give the host:port of its head, or 'auto', on one of its nodes. "
            "Oribi neither starts a cluster nor goes through Ray Client (ray://)."
        )
    if address is not None and address != "auto" and _is_connected():
        present = connected_ray().get_runtime_context().gcs_address
        if address != present and not _endpoints(address) & _endpoints(present):
            raise OribiError(
                f"ray_address={address!r}, but this process is connected to Ray at {present} already. Leave out "
                "ray_address to use that cluster, or first close its trainers and call ray.shutdown()."
            )


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A block in which Ray can be called. A connection that the user has made is used, and stays open."""
    global _wanted_address
    check_address(address)
    _wanted_address = _resolve(address or "auto")
    with _shared_connection.held():
        yield


def connected_ray() -> Any:
    """The module `ray`, for one call. Without a connection, most of its functions would start a cluster."""
    if not _is_connected():
        raise RunFailed("The connection to Ray was closed during the run. Call ray.shutdown() only after it.")
    return sys.modules["ray"]


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _resolve(address: str) -> str:
    return (os.environ.get("RAY_ADDRESS") or address) if address == "auto" else address


def _endpoints(address: str) -> set[tuple[str, int]]:
    """The IP addresses and port that host:port stands for. A name of this machine stands for all of its addresses."""
    host, _, port = address.rpartition(":")
    try:
        found = {str(each[4][0]) for each in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return set()
    own = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    is_here = any(ip in own or ip.startswith("127.") for ip in found)
    return {(ip, int(port)) for ip in (own if is_here else found)}


@contextlib.contextmanager
def _connection() -> Iterator[None]:
    if _is_connected():
        yield
        return
    address = _wanted_address
    _check_reachable(address)
    with contextlib.ExitStack() as undo:
        with _undoing_rays_changes(undo):
            with default_variable("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1"):
                import ray
            try:  # In the main thread, Ray would take SIGTERM for itself and be deaf to Ctrl-C meanwhile.
                call_watched(lambda: ray.init(address, logging_level=logging.ERROR))
            except Exception as error:
                cause = " ".join(f"{error} {error.__cause__ or ''}".split())[:600]
                raise OribiError(f"Cannot join the Ray cluster at {address}, as one of its nodes: {cause}") from None
        undo.callback(ray.shutdown)
        yield


def _check_reachable(address: str) -> None:
    """Raises at once if nothing listens at the address. Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECTING_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise OribiError(f"No Ray cluster answers at {address}: {first_line(error)}. Start it first.") from None


@contextlib.contextmanager
def _undoing_rays_changes(undo: contextlib.ExitStack) -> Iterator[None]:
    """A block that imports Ray and connects. What it changes in the process is put back at its end, or by `undo`."""
    path, excepthook, variables = list(sys.path), sys.excepthook, dict(os.environ)
    undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    undo.callback(_take_back_sigterm)
    if not faulthandler.is_enabled():
        undo.callback(faulthandler.disable)
    try:
        yield
    finally:
        sys.path[:], sys.excepthook = path, excepthook
        _take_back_sigterm()
        for name, value in os.environ.items():
            if variables.get(name) != value:
                undo.callback(_set_variable, name, variables.get(name))


def _take_back_sigterm() -> None:
    """If the user has imported Ray, its C++ replaces the handler behind Python's back, both coming and going."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


_shared_connection = SharedChange(_connection)


class ActorLost(OribiError):
    """A remote actor or its node has died or hung, which a new actor may cure."""


class RemoteActor:
    """The learner's handle on one `ActorProcess`. Ray never restarts the process, and never repeats a call.

    Making a handle asks Ray for a place with those resources, and does not wait for it.
    """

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
        """Whether the cluster has found room for the actor, and started its process."""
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
        """Gives the actor a while to close its envs, and then ends it."""
        self.begin_to_close()
        try:
            if self._closed:
                concurrent.futures.wait([self._closed], max(0.0, self._closing.result() - time.monotonic()))
        finally:
            self.kill()

    def kill(self) -> None:
        """Ends the actor's process, or withdraws the request for a place."""
        with contextlib.suppress(RunFailed):
            connected_ray().kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> concurrent.futures.Future[Any]:
        """Starts a call. Unlike with `ray.get`, its future can be waited for together with others."""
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
    """Turns one of Ray's errors into `ActorLost` if a new actor may cure it, and into an `OribiError` otherwise."""
    exceptions = connected_ray().exceptions
    text = re.sub(r"\x1b\[\d+m", "", str(error)).strip()  # without Ray's colours
    last_line = text.rpartition("\n")[2]
    if getattr(error, "actor_init_failed", False):
        return OribiError(f"its node cannot import Oribi. Install it on every node. {last_line}")
    if isinstance(error, exceptions.RayTaskError) and not isinstance(error.cause, exceptions.RayError):
        return OribiError(str(error.cause) if isinstance(error.cause, OribiError) else f"it raised an error:\n{text}")
    first_sentence = last_line.partition(". ")[0]
    return ActorLost(f"died ({type(error).__name__}: {first_sentence[:200]})")


def count_places(nodes: Sequence[dict[str, float]], resources: dict[str, float]) -> float:
    """The number of actors that fit on the nodes, if each needs `resources`. No actor can span two nodes."""
    needed = {name: amount for name, amount in resources.items() if amount}
    if not needed:
        return math.inf
    return sum(min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in needed.items()) for node in nodes)


def describe_resources(resources: dict[str, float]) -> str:
    """The resources as they are written on the command line."""
    return " ".join(f"{name}={amount:g}" for name, amount in resources.items())


class CapacityWatch:
    """Warns when actors lack a place, and raises once the run has had to wait for them for `remote_timeout`.

    It waits that long because nodes may still be joining. `wanted` counts the actors of all the learner's hosts.
    """

    def __init__(self, settings: RuntimeSettings, resources: dict[str, float], wanted: int) -> None:
        self.is_short = False  # whether actors without a place may stay so, and are not just starting
        self._settings, self._resources, self._wanted = settings, resources, wanted
        self._next_check = 0.0
        self._stalled_since: float | None = None
        self._last_warning = ""

    def check(self, actors: Sequence[RemoteActor]) -> None:
        """Looks at this host's actors, at most once a second."""
        now, timeout = time.monotonic(), self._settings.remote_timeout
        if now < self._next_check:
            return
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        waits = [now - actor.launched_at for actor in actors if not actor.is_placed]
        shortage = self._shortage(max(waits)) if waits else ""
        self.is_short = bool(shortage)
        can_go_on = self._settings.pacing == "free" and len(waits) < len(actors)
        if shortage and shortage != self._last_warning:
            outlook = "It trains with those that have one" if self._settings.pacing == "free" else "It needs them all"
            _log.warning(f"{shortage} {outlook}, and waits for up to {timeout:g} s (remote_timeout) if it must.")
        self._last_warning = shortage
        if can_go_on or not shortage:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since > timeout:
            free_pacing = "" if self._settings.pacing == "free" else " With pacing='free', actors may join late."
            raise RunFailed(
                f"{shortage} It has waited for {timeout:g} s (remote_timeout). "
                f"Add nodes, or lower remote_actors or remote_resources.{free_pacing}"
            )

    def _shortage(self, longest_wait: float) -> str:
        nodes = [node["Resources"] for node in connected_ray().nodes() if node["Alive"]]
        places, each = count_places(nodes, self._resources), describe_resources(self._resources)
        if places < self._wanted:
            return f"The cluster has a place for {places} of the run's {self._wanted} remote actors, at {each} each."
        if longest_wait > _SECONDS_TO_PLACE:
            return f"Some of the run's remote actors get no place, at {each} each. Other jobs may hold the cluster."
        return ""

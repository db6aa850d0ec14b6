"""This process's connection to a Ray cluster that is already running. Nothing here ever starts one."""

import contextlib
import faulthandler
import importlib.util
import logging
import os
import re
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from oribi.errors import OribiError, RunFailed, first_line
from oribi.process import SharedChange, default_variable
from oribi.waiting import call_watched

_CONNECTING_SECONDS = 5.0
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
    _knock(address)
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


def _knock(address: str) -> None:
    """Ray itself would go on trying for minutes."""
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

"""Waiting until all hosts have come, and noticing at once that another host's process has ended.

JAX cannot be left to do either. It aborts the process if its port is in use or a host does not come. When a host ends,
a collective may just hang, and JAX's heartbeat aborts the survivors unsaved.
"""

import contextlib
import re
import select
import socket
import time

from oribi.errors import OribiError
from oribi.runtime.hardware.hosts import Hosts

_ALL_HAVE_COME = b"all have come\n"
_SECONDS_TO_GREET, _SECONDS_BETWEEN_TRIES = 5.0, 0.2
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # A dead machine shows after 30 seconds.
_IF_LATE = "Start the same command on every host, check that they reach that port, or raise host_timeout."


class Lifelines:
    """An idle connection from each host to rank 0. The system closes it when either process ends, however it ends.

    Making one waits for all hosts, for up to `hosts.timeout`. Rank 0 listens on the coordinator's port until then, and
    leaves it free for JAX.
    """

    def __init__(self, hosts: Hosts, coordinator: str, is_on_loopback: bool) -> None:
        name, _, port = coordinator.rpartition(":")
        if hosts.leads:
            self._lines = _receive_the_others(hosts, name if is_on_loopback else "", int(port))
        else:
            self._lines = [_call_rank_0(hosts, name.strip("[]"), int(port))]
        for line in self._lines:
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                if hasattr(socket, option):
                    line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def any_cut(self) -> bool:
        """Whether a connection has closed. Nothing more is sent on any, so one that can be read from has."""
        return any(map(_is_readable, self._lines))


def _receive_the_others(hosts: Hosts, interface: str, port: int) -> list[socket.socket]:
    """Rank 0's connections to all other hosts. Whatever connects without a host's greeting is dropped."""
    deadline, lines = time.monotonic() + hosts.timeout, dict[int, socket.socket]()
    both_families = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families else socket.AF_INET
    try:
        server = socket.create_server(
            (interface, port), family=family, backlog=hosts.count, dualstack_ipv6=both_families
        )
    except OSError as error:
        raise OribiError(f"rank 0 cannot listen there: {error.strerror}. Give coordinator a free port.") from None
    with server, contextlib.ExitStack() as on_failure:
        server.settimeout(_SECONDS_BETWEEN_TRIES)
        while missing := [rank for rank in range(1, hosts.count) if rank not in lines]:
            if time.monotonic() > deadline:
                raise OribiError(f"the ranks {missing} have not come within {hosts.timeout:g} s. {_IF_LATE}")
            with contextlib.suppress(TimeoutError, ConnectionError):
                line = on_failure.enter_context(server.accept()[0])
                line.settimeout(_SECONDS_TO_GREET)
                if greeting := re.fullmatch(rb"rank (\d+) of (\d+)\n", line.recv(64)):
                    rank, count = map(int, greeting.groups())
                    if count != hosts.count or rank not in missing:
                        raise OribiError(
                            f"a host came as rank {rank} of {count}, while the ranks {missing} of {hosts.count} were "
                            "awaited. Give all hosts the same num_hosts, and each a rank of its own."
                        )
                    lines[rank] = line
            lines = {rank: line for rank, line in lines.items() if not _is_readable(line)}  # One may have given up.
        on_failure.pop_all()
    for line in lines.values():
        with contextlib.suppress(OSError):  # `any_cut` tells of it.
            line.sendall(_ALL_HAVE_COME)
    return list(lines.values())


def _call_rank_0(hosts: Hosts, name: str, port: int) -> socket.socket:
    """This host's connection to rank 0, once that has heard from all."""
    deadline = time.monotonic() + hosts.timeout
    while True:
        try:
            line = socket.create_connection((name, port), _SECONDS_TO_GREET)
            break
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise OribiError(f"rank 0 has not come within {hosts.timeout:g} s ({error}). {_IF_LATE}") from None
            time.sleep(_SECONDS_BETWEEN_TRIES)
    line.settimeout(hosts.timeout + _SECONDS_TO_GREET)  # Rank 0 began to wait first, and so gives up first.
    with contextlib.suppress(OSError):
        line.sendall(f"rank {hosts.rank} of {hosts.count}\n".encode())
        if line.recv(len(_ALL_HAVE_COME)) == _ALL_HAVE_COME:
            return line
    line.close()
    raise OribiError("rank 0 has given up, or another program has that port. Rank 0's own message says which.")


def _is_readable(line: socket.socket) -> bool:
    poll = select.poll()
    poll.register(line, select.POLLIN)
    return bool(poll.poll(0))

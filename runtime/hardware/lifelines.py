"""Noticing at once that another host's process has ended.

A collective may just hang when that happens. JAX's own heartbeat would notice, but it aborts the survivors unsaved.
"""

import contextlib
import select
import socket

from oribi.runtime.hardware.hosts import Hosts

_CONNECTING_SECONDS = 5.0
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # A dead machine shows after 30 seconds.


class Lifelines:
    """An idle connection from each host to rank 0. The system closes it when either process ends, however it ends.

    All hosts make this together. Where a firewall is in the way, they go without.
    """

    def __init__(self, hosts: Hosts, leader: str, listen_on: str) -> None:
        self._lines: list[socket.socket] = []
        if hosts.leads:
            with socket.create_server((listen_on, 0), backlog=hosts.count) as server:
                server.settimeout(_CONNECTING_SECONDS)
                hosts.sum(server.getsockname()[1])  # This tells the others the port.
                connected = int(hosts.sum(0))
                with contextlib.suppress(OSError):
                    for _ in range(connected):
                        self._lines.append(server.accept()[0])
        else:
            port = int(hosts.sum(0))
            with contextlib.suppress(OSError):
                self._lines.append(socket.create_connection((leader, port), _CONNECTING_SECONDS))
            hosts.sum(len(self._lines))
        for line in self._lines:
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                if hasattr(socket, option):
                    line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def any_cut(self) -> bool:
        """Nothing is ever sent, so a line that can be read from has been closed."""
        poll = select.poll()
        for line in self._lines:
            poll.register(line, select.POLLIN)
        return bool(poll.poll(0))

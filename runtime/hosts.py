"""Several hosts that train as one, on `jax.distributed`.

`join_hosts` finds the others from the settings or from SLURM, and returns the `Hosts` through which every collective
call goes. JAX aborts the process if its port is in use or a host does not come. When a host dies, a collective may just
hang, until JAX's heartbeat aborts the survivors unsaved. So the hosts first meet over `Lifelines` of their own, which
give those faults a message, and let the survivors notice a death at once and save.
"""

import contextlib
import dataclasses
import math
import os
import re
import select
import socket
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from oribi.errors import HostLost, OribiError, first_line
from oribi.process import Result, call_watched
from oribi.runtime.machine import find_platform
from oribi.runtime.settings import RuntimeSettings

_SECONDS_AFTER_A_SIGNAL = 8.0  # that the other hosts get to finish their round and stop together
_SECONDS_AFTER_AN_END = 1.0  # A host that has ended may have done its part of the collective first.
_SECONDS_TO_SAVE = 120  # from `host_timeout` until JAX gives up on a host too, and aborts the others
_ALL_HAVE_COME = b"all have come\n"
_SECONDS_TO_GREET, _SECONDS_BETWEEN_TRIES = 5.0, 0.2
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # A dead machine shows after 30 seconds.
_IF_LATE = "Start the same command on every host, check that they reach that port, or raise host_timeout."

_lifelines: "Lifelines | None" = None  # They last as long as JAX's own connection, which is until the process ends.


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes that train together, and this one's rank. By default there is only this one."""

    count: int = 1
    rank: int = 0
    timeout: float = math.inf  # seconds that the others may keep this one waiting
    signal: Callable[[], int] = lambda: 0  # the number of any signal that has asked this one to stop
    one_has_ended: Callable[[], bool] = lambda: False

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the logs and checkpoints."""
        return self.rank == 0

    def together(self, collective: Callable[[], Result]) -> Result:
        """Calls a function that needs all hosts. Raises HostLost if one has died, or is waited for in vain."""
        if self.count == 1:
            return collective()
        deadlines = {f"it has been silent for {self.timeout:g} s (host_timeout)": time.monotonic() + self.timeout}

        def watch() -> None:
            now = time.monotonic()
            if self.signal():
                deadlines.setdefault("it has not stopped with this one", now + _SECONDS_AFTER_A_SIGNAL)
            if self.one_has_ended():
                deadlines.setdefault("its process has ended", now + _SECONDS_AFTER_AN_END)
            for cause, deadline in deadlines.items():
                if now > deadline:
                    raise HostLost(cause)

        try:
            return call_watched(collective, watch)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # Gloo raises either.
            if "RESOURCE_EXHAUSTED" in str(error):  # This host is out of memory.
                raise
            raise HostLost(first_line(error)) from None

    def gather(self, **numbers: float) -> dict[str, np.ndarray]:
        """Every host's value of each number. All hosts must call this together."""
        rows = np.array([list(numbers.values())], np.float64)
        if self.count > 1:
            halves = rows.view(np.uint32)  # JAX would round float64 to float32.
            gathered = self.together(lambda: np.array(multihost_utils.process_allgather(halves, tiled=True)))
            rows = gathered.view(np.float64)
        return dict(zip(numbers, rows.T, strict=True))

    def sum(self, number: float) -> float:
        """The sum of every host's number. All hosts must call this together."""
        return float(self.gather(number=number)["number"].sum())

    def share(self, total: int, name: str) -> int:
        """One host's share of the setting `name`."""
        if total % self.count:
            raise OribiError(f"{name}={total} does not divide among {self.count} hosts. Use a multiple of that.")
        return total // self.count


def join_hosts(settings: RuntimeSettings, signal: Callable[[], int]) -> Hosts:
    """Connects to the run's other hosts. JAX allows one such connection in a process, so it stays for later runs."""
    global _lifelines
    cluster = find_cluster(settings, dict(os.environ))
    if cluster and not jax.distributed.is_initialized():
        try:
            lifelines = Lifelines(cluster, settings.host_timeout)
        except OribiError as error:
            raise OribiError(f"Cannot join the hosts at {cluster.coordinator}: {error}") from None
        joining = Hosts(cluster.num_hosts, cluster.rank, settings.host_timeout, one_has_ended=lifelines.any_cut)
        joining.together(lambda: _initialize_jax(cluster, settings.host_timeout))
        _lifelines = lifelines
    find_platform()  # This starts JAX, which must come after the hosts have joined.
    if settings.num_hosts not in (None, jax.process_count()):
        raise OribiError(
            f"num_hosts={settings.num_hosts}, but JAX in this process is connected to {jax.process_count()} host(s) "
            "already, and cannot change that. Start a new process, or leave out num_hosts, coordinator and rank."
        )
    hosts = Hosts(jax.process_count(), jax.process_index(), settings.host_timeout, signal)
    return dataclasses.replace(hosts, one_has_ended=_lifelines.any_cut) if _lifelines else hosts


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The address of rank 0, and this process's place among the hosts, as `jax.distributed` takes them."""

    coordinator: str
    num_hosts: int
    rank: int
    local_device_ids: list[int] | None = None

    @property
    def is_on_loopback(self) -> bool:
        """Whether all hosts are on this machine, so that nothing need listen on another interface."""
        return self.coordinator.startswith(("127.", "localhost:"))


def find_cluster(settings: RuntimeSettings, environment: dict[str, str]) -> Cluster | None:
    """The cluster that the settings name, completed from SLURM's variables. None means a single process.

    JAX's own detection of SLURM would not serve. It does not tell the coordinator's address, which the lifelines need
    before JAX connects. It also gives each task the one GPU with its local id, however many GPUs the task has.
    """
    coordinator, count, rank, device_ids = settings.coordinator, settings.num_hosts, settings.rank, None
    if count is None and int(environment.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        count, rank = int(environment["SLURM_STEP_NUM_TASKS"]), int(environment["SLURM_PROCID"])
        port = 20000 + int(environment["SLURM_JOB_ID"]) % 10000
        coordinator = coordinator or f"{_first_node(environment['SLURM_STEP_NODELIST'])}:{port}"
        device_ids = _own_gpus(environment, math.ceil(count / int(environment.get("SLURM_STEP_NUM_NODES", count))))
    if count == 1 or (coordinator, count, rank) == (None, None, None):
        return None
    if coordinator is None or count is None or rank is None:
        raise OribiError("Several hosts need all three of coordinator (host:port of rank 0), num_hosts and rank.")
    if rank >= count:
        raise OribiError(f"rank={rank} is not among the {count} hosts, which are numbered from 0.")
    if not re.fullmatch(r".+:\d+", coordinator) or not 0 < int(coordinator.rpartition(":")[2]) < 2**16:
        raise OribiError(f"coordinator={coordinator!r} must be host:port, such as 127.0.0.1:29500.")
    return Cluster(coordinator, count, rank, device_ids)


def _own_gpus(environment: dict[str, str], tasks_per_node: int) -> list[int] | None:
    """This task's share of the GPUs that all tasks of its node see, or None if it may use all that it sees."""
    visible = len(environment.get("CUDA_VISIBLE_DEVICES", "").split(","))
    binding = " ".join(environment.get(name, "") for name in ("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND"))
    is_bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in binding or "SLURM_GPU_BIND" in environment
    is_unbound = environment.get("SLURM_GPU_BIND") == "none" or "gpu:none" in binding
    if tasks_per_node == 1 or visible == 1 or "JAX_LOCAL_DEVICE_IDS" in environment or (is_bound and not is_unbound):
        return None
    each = max(1, visible // tasks_per_node)
    first = int(environment["SLURM_LOCALID"]) * each % visible
    return list(range(first, first + each))


def _first_node(node_list: str) -> str:
    """The first name in a SLURM list such as "gpu[03-05,09],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _initialize_jax(cluster: Cluster, host_timeout: float) -> None:
    preemption_service = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_hosts,
            cluster.rank,
            cluster.local_device_ids,
            cluster_detection_method="deactivate",  # Detection may ask a cloud's metadata server.
            initialization_timeout=int(host_timeout) + _SECONDS_TO_SAVE,
            heartbeat_timeout_seconds=int(host_timeout) + _SECONDS_TO_SAVE,
            coordinator_bind_address=cluster.coordinator if cluster.is_on_loopback else None,
        )
    except RuntimeError as error:
        raise OribiError(f"Cannot join the hosts at {cluster.coordinator}: {first_line(error)}") from None
    finally:
        jax.config.update("jax_enable_preemption_service", preemption_service)


class Lifelines:
    """An idle connection from each host to rank 0. The system closes it when either process ends, however it ends.

    Making them waits for all hosts, for up to `timeout` seconds. Rank 0 listens on the coordinator's port until then,
    and leaves it free for JAX.
    """

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        hosts, (name, _, port) = Hosts(cluster.num_hosts, cluster.rank, timeout), cluster.coordinator.rpartition(":")
        if hosts.leads:
            self._lines = _accept_other_hosts(hosts, name if cluster.is_on_loopback else "", int(port))
        else:
            self._lines = [_connect_to_rank_0(hosts, name.strip("[]"), int(port))]
        for line in self._lines:
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                if hasattr(socket, option):
                    line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def any_cut(self) -> bool:
        """Whether a connection has closed. Nothing more is sent on any, so one that can be read from has."""
        return any(map(_is_readable, self._lines))


def _accept_other_hosts(hosts: Hosts, interface: str, port: int) -> list[socket.socket]:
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
        with contextlib.suppress(OSError):  # `any_cut` reports a connection that has failed.
            line.sendall(_ALL_HAVE_COME)
    return list(lines.values())


def _connect_to_rank_0(hosts: Hosts, name: str, port: int) -> socket.socket:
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

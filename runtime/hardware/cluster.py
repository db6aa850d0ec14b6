"""Finding and joining a run's other hosts, on `jax.distributed`."""

import dataclasses
import math
import os
import re
from collections.abc import Callable

import jax

from oribi.errors import OribiError, first_line
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.lifelines import Lifelines
from oribi.runtime.hardware.platform import find_platform
from oribi.runtime.settings import RuntimeSettings

_SECONDS_TO_SAVE = 120  # from `host_timeout` until JAX gives up on a host too, and aborts the others
_lifelines: Lifelines | None = None  # They last as long as JAX's own connection.


@dataclasses.dataclass(frozen=True)
class Cluster:
    """What `jax.distributed` needs to know."""

    coordinator: str
    num_hosts: int
    rank: int
    local_device_ids: list[int] | None = None

    @property
    def is_on_loopback(self) -> bool:
        """Whether all hosts are on this machine, so that nothing need listen on another interface."""
        return self.coordinator.startswith(("127.", "localhost:"))


def find_cluster(settings: RuntimeSettings, environment: dict[str, str]) -> Cluster | None:
    """The cluster that the settings name, completed from SLURM's variables. None means a single process."""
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


def join_hosts(settings: RuntimeSettings, signal: Callable[[], int]) -> Hosts:
    """Connects to the run's other hosts. JAX allows one such connection in a process, so it stays for later runs."""
    global _lifelines
    cluster = find_cluster(settings, dict(os.environ))
    if cluster and not jax.distributed.is_initialized():
        joining = Hosts(cluster.num_hosts, cluster.rank, settings.host_timeout)
        try:
            lifelines = Lifelines(joining, cluster.coordinator, cluster.is_on_loopback)
        except OribiError as error:
            raise OribiError(f"Cannot join the hosts at {cluster.coordinator}: {error}") from None
        joining = dataclasses.replace(joining, one_has_ended=lifelines.any_cut)
        joining.together(lambda: _connect(cluster, settings.host_timeout))
        _lifelines = lifelines
    find_platform()  # This starts JAX, which must come after the hosts have joined.
    if settings.num_hosts not in (None, jax.process_count()):
        raise OribiError(
            f"num_hosts={settings.num_hosts}, but JAX in this process is connected to {jax.process_count()} host(s) "
            "already, and cannot change that. Start a new process, or leave out num_hosts, coordinator and rank."
        )
    hosts = Hosts(jax.process_count(), jax.process_index(), settings.host_timeout, signal)
    return dataclasses.replace(hosts, one_has_ended=_lifelines.any_cut) if _lifelines else hosts


def _connect(cluster: Cluster, host_timeout: float) -> None:
    preemption_service = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_hosts,
            cluster.rank,
            cluster.local_device_ids,
            cluster_detection_method="deactivate",
            initialization_timeout=int(host_timeout) + _SECONDS_TO_SAVE,
            heartbeat_timeout_seconds=int(host_timeout) + _SECONDS_TO_SAVE,
            coordinator_bind_address=cluster.coordinator if cluster.is_on_loopback else None,
        )
    except RuntimeError as error:
        raise OribiError(f"Cannot join the hosts at {cluster.coordinator}: {first_line(error)}") from None
    finally:
        jax.config.update("jax_enable_preemption_service", preemption_service)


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

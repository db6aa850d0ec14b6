"""Several processes that train as one, on `jax.distributed`."""

import dataclasses
import os
import re

import jax
import numpy as np
from jax.experimental import multihost_utils

from oribi.errors import OribiError
from oribi.runtime.settings import RuntimeSettings

_HEARTBEAT_SECONDS = 30  # how long the others may take to notice that a host has died


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes that train together, and this one's rank. By default it is alone."""

    count: int = 1
    rank: int = 0

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the logs and checkpoints."""
        return self.rank == 0

    def gather(self, **numbers: float) -> dict[str, np.ndarray]:
        """Every host's value of each number. All hosts must call this together."""
        rows = np.array([list(numbers.values())], np.float64)
        if self.count > 1:
            # As raw words, because JAX would round float64 to float32.
            rows = np.array(multihost_utils.process_allgather(rows.view(np.uint32), tiled=True)).view(np.float64)
        return dict(zip(numbers, rows.T, strict=True))

    def sum(self, number: float) -> float:
        """The sum of every host's number. All hosts must call this together."""
        return float(self.gather(number=number)["number"].sum())

    def share(self, total: int, name: str) -> int:
        """One host's share of the setting `name`."""
        if total % self.count:
            raise OribiError(f"{name}={total} does not divide among {self.count} hosts. Use a multiple of that.")
        return total // self.count


@dataclasses.dataclass(frozen=True)
class Cluster:
    """What `jax.distributed` needs to know."""

    coordinator: str
    num_hosts: int
    rank: int
    local_device_ids: list[int] | None = None


def find_cluster(settings: RuntimeSettings, environment: dict[str, str]) -> Cluster | None:
    """The cluster that the settings name, completed from SLURM's variables. None means a single process."""
    coordinator, count, rank, device_ids = settings.coordinator, settings.num_hosts, settings.rank, None
    if count is None and int(environment.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        count, rank = int(environment["SLURM_STEP_NUM_TASKS"]), int(environment["SLURM_PROCID"])
        port = 20000 + int(environment["SLURM_JOB_ID"]) % 10000
        coordinator = coordinator or f"{_first_node(environment['SLURM_STEP_NODELIST'])}:{port}"
        shares_a_node = count > int(environment.get("SLURM_STEP_NUM_NODES", count))
        if shares_a_node and "," in environment.get("CUDA_VISIBLE_DEVICES", ""):
            device_ids = [int(environment["SLURM_LOCALID"])]
    if count == 1 or (coordinator, count, rank) == (None, None, None):
        return None
    if coordinator is None or count is None or rank is None:
        raise OribiError("Several hosts need all three of coordinator (host:port of rank 0), num_hosts and rank.")
    if rank >= count:
        raise OribiError(f"rank={rank} is not among the {count} hosts, which are numbered from 0.")
    if not re.fullmatch(r".+:\d+", coordinator):
        raise OribiError(f"coordinator={coordinator!r} must be host:port, such as 127.0.0.1:29500.")
    return Cluster(coordinator, count, rank, device_ids)


def join_hosts(settings: RuntimeSettings) -> Hosts:
    """Connects to the run's other hosts. JAX allows one such connection in a process, so it stays for later runs."""
    cluster = find_cluster(settings, dict(os.environ))
    if cluster and not jax.distributed.is_initialized():
        preemption_service = jax.config.values["jax_enable_preemption_service"]
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
        loopback = cluster.coordinator.startswith(("127.", "localhost:"))
        try:
            jax.distributed.initialize(
                cluster.coordinator,
                cluster.num_hosts,
                cluster.rank,
                cluster.local_device_ids,
                cluster_detection_method="deactivate",
                heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
                coordinator_bind_address=cluster.coordinator if loopback else None,
            )
        except RuntimeError as error:
            raise OribiError(f"Cannot join the hosts at {cluster.coordinator}: {error}") from None
        finally:
            jax.config.update("jax_enable_preemption_service", preemption_service)
    return Hosts(jax.process_count(), jax.process_index())


def _first_node(node_list: str) -> str:
    """The first name in a SLURM list such as "gpu[03-05,09],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]

"""This host's share of a run's envs, batch and devices."""

import dataclasses
from collections.abc import Callable

import numpy as np

from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.runtime.hardware.cluster import join_hosts
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.hardware.placement import Placement, place, simulate_devices
from oribi.runtime.settings import RuntimeSettings


@dataclasses.dataclass(frozen=True)
class Layout:
    """Sizes count what is on this host. Every host has the same."""

    hosts: Hosts
    placement: Placement
    num_envs: int
    batch_size: int  # in unrolls
    actor_envs: list[np.ndarray]  # each actor's envs, numbered within this host. The first has the most.
    workers: int


def lay_out(settings: RuntimeSettings, batch_size: int, source: EnvSource, signal: Callable[[], int]) -> Layout:
    """Joins the other hosts, if there are any, and divides the run among them. `signal` is as in `Hosts`."""
    simulate_devices(settings)
    hosts = join_hosts(settings, signal)
    num_envs, batch_size = hosts.share(settings.num_envs, "num_envs"), hosts.share(batch_size, "batch_size")
    placement = place(settings, num_envs)
    if hosts.count > 1 and settings.pacing == "free" and num_envs % len(placement.actors):
        raise OribiError("With free pacing on several hosts, num_envs must divide evenly among all actors.")
    if hosts.count > 1 and not settings.jit:
        raise OribiError("jit=False works on one host only.")
    actor_envs = np.array_split(np.arange(num_envs), len(placement.actors))
    workers = source.default_workers(usable_cores()) if settings.workers is None else settings.workers
    return Layout(hosts, placement, num_envs, batch_size, actor_envs, workers)

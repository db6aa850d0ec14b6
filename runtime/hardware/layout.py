"""This host's share of a run's envs, batch and devices."""

import dataclasses
import math

import numpy as np

from oribi.agents import Agent
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.hardware.placement import Placement, place
from oribi.runtime.hardware.platform import find_platform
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
    steps_apart: bool = False  # whether each env goes at its own pace, and an actor gives half of them at a time

    @property
    def unrolls_at_once(self) -> list[int]:
        """How many each actor gives in one turn."""
        return [len(envs) // (2 if self.steps_apart else 1) for envs in self.actor_envs]


def lay_out(settings: RuntimeSettings, agent: Agent, source: EnvSource, model: BuiltModel, hosts: Hosts) -> Layout:
    """Divides the run among the hosts, and this one's share among its devices and threads."""
    num_envs, batch_size = hosts.share(settings.num_envs, "num_envs"), hosts.share(agent.batch_size, "batch_size")
    objects = _count_objects(num_envs, source, hosts, settings)
    groups = objects
    if agent.stale_gradients and settings.pacing == "free":  # A batch is then one actor's, and must not shrink with it.
        groups = 1 if num_envs % batch_size else math.gcd(objects, num_envs // batch_size)
    placement = place(settings, find_platform(), model, num_envs, objects, groups)
    if hosts.count > 1 and settings.pacing == "free" and objects % len(placement.actors):
        raise OribiError("With free pacing on several hosts, num_envs must divide evenly among all actors.")
    if hosts.count > 1 and not settings.jit:
        raise OribiError("jit=False works on one host only.")
    by_object = np.arange(num_envs).reshape(objects, source.width)
    actor_envs = [share.ravel() for share in np.array_split(by_object, len(placement.actors))]
    workers = source.default_workers(usable_cores()) if settings.workers is None else settings.workers
    # An unroll may then span several sets of parameters, which a stale gradient cannot.
    may_drift = settings.pacing == "free" and not (agent.stale_gradients or settings.info_keys)
    in_quarters = all(len(envs) % 4 == 0 for envs in actor_envs)
    steps_apart = may_drift and in_quarters and source.can_step_apart and not placement.acts_on_host
    return Layout(hosts, placement, num_envs, batch_size, actor_envs, workers, steps_apart)


def _count_objects(num_envs: int, source: EnvSource, hosts: Hosts, settings: RuntimeSettings) -> int:
    """The vector envs, games or single envs on this host. No actor can take a part of one."""
    objects, left_over = divmod(num_envs, source.width)
    made_already = max(1, len(source.tasks))
    if source.is_one_object and (left_over or objects != made_already):
        raise OribiError(
            f"{source.name} is made already, so num_envs must be {made_already * source.width * hosts.count}. "
            "For another number, give a function that takes num_envs and makes a vector env of that size."
        )
    if left_over:
        raise OribiError(
            f"{source.name} holds {source.width} envs or players, and each host needs whole ones. "
            f"Make num_envs a multiple of {source.width * hosts.count}."
        )
    if source.width > 1 and (settings.actors or 1) > objects:
        raise OribiError(
            f"actors={settings.actors} would have to share {objects} object(s) of {source.width} envs or players. "
            "Lower actors or raise num_envs."
        )
    return objects

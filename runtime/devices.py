"""How one host's share of a run is laid out over its devices.

`lay_out` divides the envs and the batch among the hosts and their actors. Its `Placement` says which devices act and
which learn. The number of actors follows from the work, and never from the number of devices. `LearnerDevices` runs a
pure function on the learner's devices of all hosts, with `jax.pmap`.
"""

import contextlib
import dataclasses
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oribi.agents import Agent
from oribi.envs.batched import EnvSource
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime import trajectories
from oribi.runtime.gradient import AXIS
from oribi.runtime.hosts import Hosts
from oribi.runtime.machine import Platform, find_platform, usable_cores
from oribi.runtime.settings import RuntimeSettings
from oribi.runtime.trajectories import Blocks
from oribi.types import Array, Trajectory, Tree, leaves

# In weights times envs. A CPU does this much in about the time of a call to an accelerator and the copies around it.
_MOST_WORK_FOR_A_CPU = 2**23
_ENVS_PER_ACTOR = 128  # On an accelerator, fewer envs take as long, and every call costs time in Python.
_FEWEST_ACTORS = 2  # On an accelerator, one actor's envs then step while the other's network runs.


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices that learn and the devices that act."""

    platform: Platform
    learner: list[Any]  # this host's
    all_learners: list[Any]  # every host's
    actors: list[Any]  # one for each actor thread
    acts_on_host: bool  # whether the actors' devices work in the memory that the envs write to


@dataclasses.dataclass(frozen=True)
class Layout:
    """One host's share of a run. The sizes count what is on this host, and are the same on every host."""

    hosts: Hosts
    placement: Placement
    num_envs: int
    batch_size: int  # in unrolls
    actor_envs: list[np.ndarray]  # each actor's envs, numbered within this host. The first has the most.
    workers: int
    steps_asynchronously: bool = False  # whether each env steps at its own pace, as in `AsyncRollout`

    @property
    def unrolls_at_once(self) -> list[int]:
        """The number of unrolls that each actor gives in one turn."""
        return [len(envs) // (2 if self.steps_asynchronously else 1) for envs in self.actor_envs]


def lay_out(settings: RuntimeSettings, agent: Agent, source: EnvSource, model: BuiltModel, hosts: Hosts) -> Layout:
    """Divides the run among the hosts, and this one's share among its devices and threads."""
    num_envs, batch_size = hosts.share(settings.num_envs, "num_envs"), hosts.share(agent.batch_size, "batch_size")
    objects = _count_objects(num_envs, source, hosts, settings)
    groups = objects
    if agent.stale_gradients and settings.pacing == "free":  # A batch is then one actor's, and must not shrink with it.
        groups = 1 if num_envs % batch_size else math.gcd(objects, num_envs // batch_size)
    placement = _place(settings, find_platform(), model, num_envs, objects, groups)
    if hosts.count > 1 and settings.pacing == "free" and objects % len(placement.actors):
        raise OribiError("With free pacing on several hosts, num_envs must divide evenly among all actors.")
    if hosts.count > 1 and not settings.jit:
        raise OribiError("jit=False works on one host only.")
    by_object = np.arange(num_envs).reshape(objects, source.width)
    actor_envs = [share.ravel() for share in np.array_split(by_object, len(placement.actors))]
    workers = source.default_workers(usable_cores()) if settings.workers is None else settings.workers
    # An unroll may then span several sets of parameters, which a stale gradient cannot.
    may_drift = settings.pacing == "free" and not (agent.stale_gradients or settings.info_keys or model.spec.info)
    in_quarters = all(len(envs) % 4 == 0 for envs in actor_envs)
    steps_asynchronously = may_drift and in_quarters and source.can_step_asynchronously and not placement.acts_on_host
    return Layout(hosts, placement, num_envs, batch_size, actor_envs, workers, steps_asynchronously)


def _count_objects(num_envs: int, source: EnvSource, hosts: Hosts, settings: RuntimeSettings) -> int:
    """Counts this host's env objects: vector envs, multi-player games or single envs. No two actors can share one."""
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


def _place(
    settings: RuntimeSettings, platform: Platform, model: BuiltModel, num_envs: int, objects: int, groups: int
) -> Placement:
    """Gives each device its role, and chooses the number of actors.

    The first devices of each host learn. Actors get the next `actor_devices`, the CPU, or else the learner's devices.
    This host's `num_envs` envs come in `objects` that no two actors can share. Unless the user says otherwise, actors
    get equal numbers of the `groups` into which the envs fall.
    """
    light = is_light(model, num_envs)
    learners, own = _divide_devices(settings, platform, light)
    if settings.remote_actors:
        acting, usual_threads = [], 1
    elif own:
        acting, usual_threads = own, len(own) * (_FEWEST_ACTORS if platform.accelerated else 1)
    elif not platform.accelerated:
        acting, usual_threads = learners, 1
    elif platform.cpu is not None and light:
        acting, usual_threads = [], 1
    else:
        acting, usual_threads = learners, _even_threads(num_envs, groups)
    threads = settings.remote_actors or settings.actors or min(groups, usual_threads)
    if threads > objects:
        name = "remote_actors" if settings.remote_actors else "actors"
        raise OribiError(f"{name}={threads} is more than the {objects} env(s) on this host. Raise num_envs.")
    # Neighbours share a device, as their unrolls do in a batch.
    actors = [acting[thread * len(acting) // threads] if acting else platform.cpu for thread in range(threads)]
    every_hosts = [device for host in range(jax.process_count()) for device in jax.local_devices(host)[: len(learners)]]
    return Placement(platform, learners, every_hosts, actors, acts_on_host=not (platform.accelerated and acting))


def _divide_devices(settings: RuntimeSettings, platform: Platform, light: bool) -> tuple[list[Any], list[Any]]:
    """The devices that learn, and those that only act. A `light` network learns on one accelerator by default."""
    usual = 1 if platform.accelerated and light else platform.usual_devices
    learners = settings.devices or max(1, usual - settings.actor_devices)
    needed = learners + settings.actor_devices
    if needed > len(platform.devices):
        simulate = f"To simulate them, set JAX_NUM_CPU_DEVICES={needed} before starting."
        raise OribiError(
            f"devices={learners} and actor_devices={settings.actor_devices} need more than the "
            f"{len(platform.devices)} {platform.name} device(s) that JAX has here. "
            + ("Ask for fewer." if platform.accelerated else simulate)
        )
    return platform.devices[:learners], platform.devices[learners:needed]


def is_light(model: BuiltModel, num_envs: int) -> bool:
    """Whether a network does too little work on `num_envs` envs to repay copies to a GPU, or all-reduces between GPUs.

    A network on images is never light, since a convolution uses each weight many times.
    """
    sees_images = any(leaf.role == "image" for leaf in leaves(model.spec.observation))
    weights = sum(x.size for x in jax.tree.leaves(model.param_shapes["weights"]))
    return not sees_images and weights * num_envs <= _MOST_WORK_FOR_A_CPU


def _even_threads(num_envs: int, groups: int) -> int:
    """A number of actors that gives each the same number of envs, so that they share their compiled code."""
    wanted = max(_FEWEST_ACTORS, num_envs // _ENVS_PER_ACTOR)
    return max(threads for threads in range(1, wanted + 1) if groups % threads == 0)


class LearnerDevices:
    """The learner's devices, on which it maps functions and places arrays.

    Without `jit`, the devices are imitated op by op on one, so that a debugger can follow.
    """

    def __init__(self, placement: Placement, jit: bool) -> None:
        self._all_hosts, self._jit = placement.all_learners, jit
        self._local, self._accelerated = placement.learner, placement.platform.accelerated
        mesh = Mesh(np.array(placement.learner), (AXIS,))
        self._replicated, self.sharded = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(AXIS))
        self._identity = tuple(self._all_hosts), tuple(self._local), self._accelerated, jit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LearnerDevices) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def map(self, function: Callable[..., Any], in_axes: Any, out_axes: Any, donated: tuple[int, ...] = ()) -> Any:
        """Maps the function over every device. Axes are as for `jax.pmap`: 0 for shares, and None for replicas."""
        axes = {"axis_name": AXIS, "in_axes": in_axes, "out_axes": out_axes}
        if not self._jit:
            return jax.disable_jit()(jax.vmap(function, **axes))
        mapped = jax.pmap(function, devices=self._all_hosts, donate_argnums=donated, **axes)
        weakref.finalize(mapped, _forget_compiled, function)
        return mapped

    def replicate(self, tree: Tree) -> Tree:
        """Copies the arrays to each of this host's devices."""
        return jax.device_put(tree, self._replicated)

    def replicated_shapes(self, shapes: Tree) -> Tree:
        """The shapes and sharding that `replicate` returns. A trace made with them serves the real arrays too."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._replicated), shapes)

    def shard(self, trajectory: Trajectory) -> Trajectory:
        """Pads until each device gets the same number of unrolls, and adds a leading axis of devices."""
        share = share_size(trajectory.num_unrolls, len(self._local), multiple=1)
        return trajectories.map_unrolls(self._split, trajectories.pad(trajectory, share * len(self._local)))

    def send(self, shares: Tree, replicas: Tree = None) -> tuple[Tree, Tree]:
        """Starts copying each share straight to its device, and the replicas to all. A CPU reads them as they are."""
        if not self._accelerated:
            return shares, replicas
        return jax.device_put(shares, self.sharded), self.replicate(replicas)

    def _split(self, axis: int, x: Array) -> Array:
        if isinstance(x, Blocks):
            return self._deliver(x)
        return x.reshape(*x.shape[:axis], len(self._local), -1, *x.shape[axis + 1 :]).swapaxes(0, axis)

    def _deliver(self, blocks: Blocks) -> jax.Array:
        """Joins each device's blocks into its share. A block moves only if it lies on another device."""
        each = len(blocks.arrays) // len(self._local)
        placed = jax.device_put(list(blocks.arrays), [device for device in self._local for _ in range(each)])
        shape = (len(self._local), *placed[0].shape[1:])
        columns = [jax.make_array_from_single_device_arrays(shape, self.sharded, placed[i::each]) for i in range(each)]
        return columns[0] if each == 1 else _join_columns(columns)


def share_size(num_unrolls: int, devices: int, multiple: int) -> int:
    """The number of unrolls that each device gets, padding included."""
    return multiple * math.ceil(num_unrolls / (devices * multiple))


def replica(tree: Tree, device: Any) -> Tree:
    """Replicated arrays on one device: its own replica if it holds one, and else a copy of the first."""

    def nearest(array: Any) -> Any:
        if not isinstance(array, jax.Array):
            return array
        # A sole shard would keep the learner's mesh in its type, and acting would compile twice.
        others = array.addressable_shards[1:] if array.sharding.num_devices > 1 else ()
        return next((shard.data for shard in others if shard.device == device), array.addressable_data(0))

    arrays = jax.tree.map(nearest, tree)
    already_there = all(array.device == device for array in jax.tree.leaves(arrays))
    return arrays if already_there else jax.device_put(arrays, device)


def first_replica(tree: Tree) -> Tree:
    """Replicated arrays as the first of this host's devices holds them."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


@jax.jit
def _join_columns(columns: list[jax.Array]) -> jax.Array:
    return jax.numpy.concatenate(columns, axis=2)


def _forget_compiled(function: Callable[..., Any]) -> None:
    """Drops a function's compiled code from pmap's cache, which refers to its own keys and so keeps it for ever.

    The only public remedy, `jax.clear_caches`, would drop the user's code too. A test fails if this one stops working.
    """
    with contextlib.suppress(AttributeError, KeyError):
        sys.modules["jax._src.pmap"]._cached_shard_map.evict_function(function)  # noqa: SLF001

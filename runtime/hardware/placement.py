"""Which devices act and which learn. The number of actors follows from the work, and never from that of devices."""

import dataclasses
from typing import Any

import jax

from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.hardware.platform import Platform
from oribi.runtime.settings import RuntimeSettings
from oribi.trees import Tree, leaves

# Weights times envs. A CPU does so much in about the time of a call to an accelerator and the copies around it.
_MOST_WORK_FOR_A_CPU = 2**23
_ENVS_PER_ACTOR = 128  # on an accelerator, where fewer take as long, and every call costs time in Python
_FEWEST_ACTORS = 2  # there, so that one's envs step while the other's network runs


@dataclasses.dataclass(frozen=True)
class Placement:
    """Devices by their role."""

    platform: Platform
    learner: list[Any]  # this host's
    all_learners: list[Any]  # every host's
    actors: list[Any]  # one for each actor thread
    acts_on_host: bool  # whether the actors' devices work in the memory that the envs write to


def place(
    settings: RuntimeSettings, platform: Platform, model: BuiltModel, num_envs: int, objects: int, groups: int
) -> Placement:
    """The first devices of each host learn. Actors get the next `actor_devices`, the CPU, or else the learner's.

    This host's `num_envs` envs come in so many `objects`, none of which two actors can share. Unless the user says
    otherwise, actors get equal numbers of the `groups` into which the envs fall.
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


def replica(tree: Tree, device: Any) -> Tree:
    """Arrays on that device. It reads its own replica if it holds one, and else gets a copy of the first."""

    def nearest(array: Any) -> Any:
        if not isinstance(array, jax.Array):
            return array
        # A sole shard would keep the learner's mesh in its type, and acting would compile twice.
        others = array.addressable_shards[1:]
        return next((shard.data for shard in others if shard.device == device), array.addressable_data(0))

    arrays = jax.tree.map(nearest, tree)
    already_there = all(array.device == device for array in jax.tree.leaves(arrays))
    return arrays if already_there else jax.device_put(arrays, device)


def first_replica(tree: Tree) -> Tree:
    """Replicated arrays as the first of this host's devices holds them."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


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
    """Whether a network does too little work on so many envs to repay copies to a GPU, or all-reduces between GPUs.

    A network on images is never light, since a convolution uses each weight many times.
    """
    sees_images = any(leaf.role == "image" for leaf in leaves(model.spec.observation))
    weights = sum(x.size for x in jax.tree.leaves(model.param_shapes["weights"]))
    return not sees_images and weights * num_envs <= _MOST_WORK_FOR_A_CPU


def _even_threads(num_envs: int, groups: int) -> int:
    """Actors of one size share their compiled code."""
    wanted = max(_FEWEST_ACTORS, num_envs // _ENVS_PER_ACTOR)
    return max(threads for threads in range(1, wanted + 1) if groups % threads == 0)

"""Which devices act and which learn."""

import contextlib
import dataclasses
import os
from typing import Any

import jax

from oribi.errors import OribiError
from oribi.runtime.settings import RuntimeSettings
from oribi.trees import Tree

_ACTORS_PER_ACCELERATOR = 2  # so that one's envs step while the other's network runs


@dataclasses.dataclass(frozen=True)
class Placement:
    """Devices by their role."""

    learner: list[Any]  # this host's
    all_learners: list[Any]  # every host's
    actors: list[Any]  # one for each actor thread

    @property
    def on_cpu(self) -> bool:
        """Whether the devices are CPUs, real or simulated."""
        return self.learner[0].platform == "cpu"


def simulate_devices(settings: RuntimeSettings) -> None:
    """Splits the CPU into as many devices as were asked for.

    JAX fixes its devices at its first computation. So this works only before that, and cannot be undone.
    """
    wanted = (settings.devices or 1) + settings.actor_devices
    chosen_by_user = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if wanted > 1 and not chosen_by_user:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", wanted)


def place(settings: RuntimeSettings, local_envs: int) -> Placement:
    """The first devices of each host learn. Actors get the next `actor_devices`, or else share the learner's."""
    local = jax.local_devices()
    platform = local[0].platform
    learners = settings.devices or max(1, len(local) - settings.actor_devices)
    needed = learners + settings.actor_devices
    if needed > len(local):
        simulate = f"To simulate them, set JAX_NUM_CPU_DEVICES={needed} before starting."
        raise OribiError(
            f"devices={learners} and actor_devices={settings.actor_devices} need more than the {len(local)} "
            f"{platform} device(s) that JAX has here. {simulate if platform == 'cpu' else 'Ask for fewer.'}"
        )
    acting = local[learners:needed] or local[:learners]
    usual = max(1, settings.actor_devices) if platform == "cpu" else _ACTORS_PER_ACCELERATOR * len(acting)
    threads = settings.actors or min(local_envs, usual)
    if threads > local_envs:
        raise OribiError(f"actors={threads} is more than the {local_envs} env(s) on this host. Raise num_envs.")
    return Placement(
        learner=local[:learners],
        all_learners=[device for host in range(jax.process_count()) for device in jax.local_devices(host)[:learners]],
        actors=[acting[thread % len(acting)] for thread in range(threads)],
    )


def first_replica(tree: Tree) -> Tree:
    """Replicated arrays as the first of this host's devices holds them."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)

"""Which cores and devices do what."""

import contextlib
import dataclasses
import os
from typing import Any

import jax
import psutil

from oribi.errors import OribiError
from oribi.runtime.settings import RuntimeSettings


def allowed_cores() -> set[int]:
    """The cores that this process may run on, which on a cluster are far fewer than the machine has."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(allowed_cores())


def available_memory() -> int:
    return psutil.virtual_memory().available


def simulate_devices(settings: RuntimeSettings) -> None:
    """Splits the CPU into as many devices as were asked for. It works only before JAX's first computation."""
    wanted = (settings.devices or 1) + settings.actor_devices
    chosen_by_user = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if wanted > 1 and not chosen_by_user:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", wanted)


@dataclasses.dataclass(frozen=True)
class Placement:
    learner: list[Any]  # this host's devices
    all_learners: list[Any]  # every host's
    actors: list[Any]  # one device for each actor thread

    @classmethod
    def choose(cls, settings: RuntimeSettings, local_envs: int) -> "Placement":
        local = jax.local_devices()
        count = settings.devices or max(1, len(local) - settings.actor_devices)
        if count + settings.actor_devices > len(local):
            remedy = "Ask for fewer."
            if local[0].platform == "cpu":
                remedy = f"To simulate them, set JAX_NUM_CPU_DEVICES={count + settings.actor_devices} before starting."
            raise OribiError(
                f"devices={count} and actor_devices={settings.actor_devices} need more than the {len(local)} "
                f"{local[0].platform} device(s) that JAX has here. {remedy}"
            )
        acting = local[count : count + settings.actor_devices] or local[:count]
        per_device = len(acting) * (1 if local[0].platform == "cpu" else 2)
        threads = settings.actors or min(
            local_envs, per_device if settings.actor_devices or local[0].platform != "cpu" else 1
        )
        if threads > local_envs:
            raise OribiError(f"actors={threads} is more than the {local_envs} env(s) on this host. Raise num_envs.")
        everywhere = [d for host in range(jax.process_count()) for d in jax.local_devices(host)[:count]]
        return cls(local[:count], everywhere, [acting[i % len(acting)] for i in range(threads)])

    @property
    def on_cpu(self) -> bool:
        return self.learner[0].platform == "cpu"

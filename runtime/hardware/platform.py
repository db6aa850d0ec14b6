"""The kind of devices that JAX has here. Tests set it, so that simulated devices take an accelerator's paths."""

import contextlib
import dataclasses
import os
from typing import Any

import jax

_split_unasked = False


@dataclasses.dataclass(frozen=True)
class Platform:
    """This host's devices."""

    name: str  # cpu, gpu or tpu
    devices: list[Any]
    cpu: Any  # the host's own processor as a device, or None if JAX_PLATFORMS leaves it out

    @property
    def accelerated(self) -> bool:
        """Whether the devices have memory and processors of their own."""
        return self.name != "cpu"

    @property
    def simulated(self) -> bool:
        """Whether they are one CPU that poses as several."""
        return self.devices[0].platform == "cpu" and len(self.devices) > 1

    @property
    def usual_devices(self) -> int:
        """How many a run with actors uses by default."""
        return 1 if _split_unasked and not self.accelerated else len(self.devices)

    @property
    def device_memory(self) -> int | None:
        """The bytes that JAX may use on each device, where it says."""
        return (self.devices[0].memory_stats() or {}).get("bytes_limit")


def find_platform() -> Platform:
    """Starts JAX's backend, after which its devices cannot change."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        cpu = None
    return Platform(jax.default_backend(), jax.local_devices(), cpu)


def simulate_devices(count: int, asked: bool) -> None:
    """Splits the CPU into so many devices. Unless the user has `asked` for them, later runs do not take them for given.

    JAX fixes its devices at its first computation. So this works only before that, and cannot be undone.
    """
    global _split_unasked
    chosen_by_user = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if count > 1 and not chosen_by_user:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)
            _split_unasked = not asked

"""The kind of devices that JAX has here. Tests set it, so that simulated devices take an accelerator's paths."""

import contextlib
import dataclasses
import logging
import os
import subprocess
import sys
from typing import Any

import jax

from oribi.errors import OribiError
from oribi.process import default_variable
from oribi.runtime.hardware.gpus import find_unused_gpus
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.hardware.xla_flags import has_started

_PLUGIN_LOG = logging.getLogger("jax._src.xla_bridge")  # JAX logs a plugin's failure to load here, and goes on.
_COUNT_GPUS = f"from {__name__} import print_gpu_count; print_gpu_count()"
_split_unasked = False
_plugin_errors: list[str] = []  # JAX tells of each only once in a process.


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
    """Starts JAX's backend, after which its devices cannot change. Raises if it cannot use GPUs that it was given."""
    has_failed = not (has_started() or _start_backend())
    if has_failed or jax.default_backend() == "cpu":
        cause = " ".join(" ".join(dict.fromkeys(_plugin_errors)).split())[:1000]
        if (unused := find_unused_gpus(cause)) and unused.were_given:
            raise OribiError(unused.message)
        if has_failed:
            raise OribiError(f"JAX does not start: {cause}. To use the CPU, set JAX_PLATFORMS=cpu before starting.")
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        cpu = None
    return Platform(jax.default_backend(), jax.local_devices(), cpu)


def _start_backend() -> bool:
    """Starts JAX with threads for the usable cores, and notes its plugins' errors. Returns whether it has started."""

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]):
            _plugin_errors.append(f"{error} {error.__cause__ or ''}")
        return True

    _PLUGIN_LOG.addFilter(note)
    try:
        # XLA counts the cores of the affinity alone, unless either variable is set.
        with default_variable("PJRT_NPROC", os.environ.get("NPROC") or str(usable_cores())):
            jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it has skipped all that JAX_PLATFORMS names.
        _plugin_errors.append(str(error) or "no platform in JAX_PLATFORMS has a device")
        return False
    finally:
        _PLUGIN_LOG.removeFilter(note)
    return True


def find_gpus() -> list[str]:
    """The ids of the usable GPUs, for CUDA_VISIBLE_DEVICES. Raises as `find_platform` does.

    JAX is asked in another process, so that this one holds no GPU memory.
    """
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    answer = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], env=variables, capture_output=True, text=True)
    last_line = (answer.stderr if answer.returncode else answer.stdout).strip().rpartition("\n")[2]
    if answer.returncode:
        raise OribiError(f"JAX does not start here: {last_line}")
    if not last_line.isdigit():
        raise OribiError(last_line)
    count, visible = int(last_line), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(gpu) for gpu in range(count)]


def print_gpu_count() -> None:
    """Prints the number of usable GPUs, or the refusal, for `find_gpus` to read."""
    try:
        print(sum(device.platform == "gpu" for device in find_platform().devices))
    except OribiError as error:
        print(error)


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

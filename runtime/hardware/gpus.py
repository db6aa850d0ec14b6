"""Whether this process was given GPUs, and what to do if JAX cannot use them."""

import dataclasses
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import jax

_DEVICE_FILES = Path("/dev")
_ALLOCATIONS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES")
_CUDA_13_DRIVER, _CUDA_13_CAPABILITY = 580, 7.5  # the least that it needs. The Makefile has them too.
_ON_THE_CPU = "To use the CPU on purpose, set JAX_PLATFORMS=cpu before starting."


@dataclasses.dataclass(frozen=True)
class UnusedGpus:
    """GPUs that JAX does not use, although the user has not asked for the CPU."""

    were_given: bool  # False for a card that merely is in the machine, with no plugin of JAX installed for it
    message: str


def find_unused_gpus(plugin_error: str = "") -> UnusedGpus | None:
    """The GPUs that a process leaves unused if JAX has only the CPU there. None means that it leaves none."""
    platforms = jax.config.values["jax_platforms"] or jax.config.values.get("jax_platform_name") or ""
    if platforms.startswith("cpu") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    has_card, plugins = _sees_a_card(), _cuda_plugins()
    signs = [f"{name}={os.environ[name]}" for name in _ALLOCATIONS if os.environ.get(name)]
    signs = [sign for sign in signs if sign != "SLURM_GPUS_ON_NODE=0"]  # That is a count, and the others are ids.
    if platforms:
        signs.append(f"JAX_PLATFORMS={platforms}")
    # NVIDIA's images set the variable whether or not the container gets a card.
    if has_card and os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "none", "void"):
        signs.append("its container has one")
    if has_card and (plugins or plugin_error):
        signs.append("it sees one, and has JAX's CUDA plugin")
    if not signs and not has_card:
        return None
    subject = f"This job was given a GPU ({signs[0]})" if signs else "This machine has an NVIDIA GPU"
    cause = f" JAX says: {plugin_error.rstrip('.')}." if plugin_error else ""
    remedy = _remedy(has_card, plugins, plugin_error)
    return UnusedGpus(bool(signs), f"{subject}, but JAX has only the CPU.{cause} {remedy} {_ON_THE_CPU}")


def _remedy(has_card: bool, plugins: list[str], plugin_error: str) -> str:
    if not has_card:
        return (
            "No NVIDIA GPU is visible to this process, so check `nvidia-smi`. A container needs `docker run --gpus` or "
            "`apptainer --nv`, and another maker's GPU needs its own plugin for JAX."
        )
    is_old = _is_too_old_for_cuda_13()
    cuda = "cuda13" if is_old is False else "cuda12"
    if not (plugins or plugin_error):
        return f"JAX's CUDA plugin is not installed. Install it with: {_install(cuda)}."
    if len(plugins) > 1 or (plugins == ["cuda13"] and is_old):
        fault = "Both CUDA plugins are installed" if len(plugins) > 1 else "The driver or card is too old for CUDA 13"
        return f"{fault}. Install Oribi in a new virtual environment, with only the extra {cuda}."
    if any(sign in plugin_error for sign in ("OUT_OF_MEMORY", "out of memory", "UNAVAILABLE", "no supported devices")):
        return "The GPU may be full or busy. End what `nvidia-smi` shows on it, or set CUDA_VISIBLE_DEVICES to another."
    logged = "" if plugin_error else "JAX logs the plugin's error as it starts. "
    return (
        f"{logged}Check that `nvidia-smi` works, that CUDA_VISIBLE_DEVICES names a card that it lists, and that "
        "LD_LIBRARY_PATH leads to no other CUDA. To repair the plugin and its libraries, run: "
        f"{_install(plugins[0] if plugins else cuda)}."
    )


def _install(cuda: str) -> str:
    return f'pip install "jax[{cuda}]=={jax.__version__}"'


def _cuda_plugins() -> list[str]:
    """The installed CUDA plugins of JAX, by the names of their extras."""
    if not importlib.util.find_spec("jax_plugins"):
        return []
    return [cuda for cuda in ("cuda12", "cuda13") if importlib.util.find_spec(f"jax_plugins.xla_{cuda}")]


def _sees_a_card() -> bool:
    """Whether this process may use an NVIDIA GPU. With a broken driver, only the card's device file shows it."""
    may_open = any(os.access(file, os.R_OK | os.W_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*"))
    return may_open or any(line.startswith("GPU ") for line in _ask_the_driver("-L"))


def _is_too_old_for_cuda_13() -> bool | None:
    """Whether the driver or any card is too old for CUDA 13. None means that the driver does not say."""
    answer = "\n".join(_ask_the_driver("--query-gpu=driver_version,compute_cap", "--format=csv,noheader"))
    cards = re.findall(r"^(\d+)[\d.]*, (\d+\.\d+)$", answer, re.MULTILINE)
    too_old = [int(driver) < _CUDA_13_DRIVER or float(capability) < _CUDA_13_CAPABILITY for driver, capability in cards]
    return any(too_old) if cards else None


def _ask_the_driver(*arguments: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False).stdout.splitlines()

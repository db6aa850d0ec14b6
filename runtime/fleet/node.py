"""The remote end of a fleet: the class that Ray runs on a node, and what the learner sends there.

An `ActorProcess` collects with the same config and rollout as a thread of the learner's would. It gets the user's own
modules in a `Shipment`, since a node may not have them. Whatever a script or a notebook defines travels in pickles.
This module imports JAX only inside functions, so that a new process can report its versions at once.
"""

import contextlib
import dataclasses
import importlib.machinery
import os
import pickle
import socket
import sys
import sysconfig
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

import oribi
from oribi.errors import OribiError
from oribi.process import SerialExecutor, installed_versions
from oribi.types import Trajectory, Tree

if TYPE_CHECKING:
    from oribi.envs.batched import EnvEvents
    from oribi.runtime.hyperparameters import Hyperparameters
    from oribi.runtime.rollouts import Rollout


_Sources = dict[str, dict[str, bytes]]  # by the folder that they are imported from, and by their path within it

_INSTALLED = {"site-packages", "dist-packages"}
_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_ACTING_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "pydantic", "cloudpickle")
_ENV_LIBRARIES = ("gymnasium", "envpool", "ale-py", "mujoco")
# An actor has no use for its thread while the network runs, and waking another costs as much as a small network does.
_OWN_JAX_OPTIONS = {"jax_platforms": "cpu", "jax_cpu_enable_async_dispatch": False}


@dataclasses.dataclass(frozen=True)
class Shipment:
    """What the learner sends once for all its remote actors. Unpickling it needs neither the user's modules nor JAX."""

    sources: _Sources
    jax_options: dict[str, Any]
    threads: int  # that JAX may use in one actor
    agent_and_configs: bytes
    first_step: int


class RemoteUnroll(NamedTuple):
    """A remote actor's answer to one request for an unroll."""

    packed: Trajectory  # as from `frames.pack`
    events: "EnvEvents"
    seconds: Counter[str]  # that it took, by activity


class ActorProcess:
    """One remote actor. Ray calls it from two threads, so that `close` can come in the middle of another method.

    The work is done in one thread of its own, because envs may be bound to their thread, as sqlite and OpenGL are.
    """

    def __init__(self) -> None:
        self._rollout: Rollout | None = None
        self._cleanup = contextlib.ExitStack()
        self._executor = SerialExecutor("oribi-actor")

    def introduce(self) -> tuple[str, dict[str, str]]:
        """The node's name, and the versions of its libraries."""
        return socket.gethostname(), actor_versions()

    def open(self, shipment: Shipment, number: int, restarts: int, calls: list[bytes]) -> None:
        """Becomes the actor with that number, of which `restarts` were lost before, and makes its envs."""
        self._executor.submit(self._open, shipment, number, restarts, calls).result()

    def collect(self, params: Tree, hparams: "Hyperparameters") -> RemoteUnroll:
        """Collects the next unroll of every env."""
        return self._executor.submit(self._collect, params, hparams).result()

    def call_envs(self, pickled_call: bytes) -> bytes:
        """Makes a pickled `EnvCall`, and returns the pickled list of each env's result."""
        assert self._rollout
        envs, (name, args, kwargs) = self._rollout.envs, from_bytes(pickled_call, "A call of the envs")
        what = f"What {name} returned"
        return self._executor.submit(lambda: to_bytes(envs.call(name, *args, **kwargs), what)).result()

    def close(self) -> None:
        """Cuts any unroll short, and closes the envs."""
        if self._rollout:
            self._rollout.interrupt()
        self._executor.submit(self._cleanup.close).result()

    def _open(self, shipment: Shipment, number: int, restarts: int, calls: list[bytes]) -> None:
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="oribi-code-"))
        make_importable(shipment.sources, Path(scratch))
        os.environ.setdefault("PJRT_NPROC", str(shipment.threads))  # XLA would start one for each core of the node.
        import jax

        from oribi.envs.batched import env_seeds
        from oribi.runtime.act import compile_act
        from oribi.runtime.actors import open_rollout

        for name, value in (shipment.jax_options | _OWN_JAX_OPTIONS).items():
            if name in jax.config.values:
                jax.config.update(name, value)
        agent, configs = from_bytes(shipment.agent_and_configs, "The env, agent or network")
        config = configs[number]
        if restarts:  # A replacement must neither repeat the first episodes nor run into the same fault.
            (seed,) = env_seeds(range(restarts, restarts + 1), config.settings.seed).values()
            config = dataclasses.replace(config, settings=config.settings.replace(seed=seed))
        act, first_calls = compile_act(agent, config.model), [from_bytes(call, "A call of the envs") for call in calls]
        self._rollout = open_rollout(config, act, jax.devices()[0], shipment.first_step, first_calls)
        self._cleanup.callback(self._rollout.envs.close)
        self._to_device = jax.jit(lambda tree: tree)  # For many small arrays, this is far faster than `device_put`.

    def _collect(self, params: Tree, hparams: "Hyperparameters") -> RemoteUnroll:
        from oribi.runtime.act import Snapshot
        from oribi.runtime.replay.frames import pack

        assert self._rollout
        stopwatch = self._rollout.stopwatch
        stopwatch.lap("wait")
        before = stopwatch.seconds()
        params, hparams = self._to_device((params, hparams))
        unroll = self._rollout.collect(Snapshot(params, reward_moments=None, updates=0, hparams=hparams))
        return RemoteUnroll(
            pack(unroll.trajectory, self._rollout.envs.spec), unroll.events, stopwatch.seconds() - before
        )


def gather_sources() -> _Sources:
    """Every module that this process has imported from outside its installed packages, with the rest of its package."""
    standard_library = Path(sysconfig.get_path("stdlib"))
    files: dict[tuple[Path, str], set[Path]] = defaultdict(set)  # by their folder and their outermost name
    for name, module in list(sys.modules.items()):
        names = name.split(".")
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "").absolute()
        if names[0] == "oribi" or _INSTALLED & set(file.parts) or file.is_relative_to(standard_library):
            continue
        is_package = file.name == "__init__.py"
        place = file.parent if is_package else file.with_name(file.name.partition(".")[0] or "_")
        if list(place.parts[-len(names) :]) == names and file.is_file():  # Otherwise no import would find it.
            files[place.parents[len(names) - 1], names[0]] |= set(place.rglob("*.py")) if is_package else {file}
    sources: _Sources = defaultdict(dict)
    for (folder, _), own in files.items():
        if not any(file.name.endswith(_COMPILED) for file in own):  # Such a package must be installed on the nodes.
            sources[str(folder)] |= {str(file.relative_to(folder)): file.read_bytes() for file in own if file.is_file()}
    return dict(sources)


def make_importable(sources: _Sources, scratch: Path) -> None:
    """Puts the sources first on `sys.path`: in place if this node has the same files, else as copies in `scratch`."""
    for number, (origin, files) in enumerate(sources.items()):
        folder = Path(origin)
        if not all(_holds(folder / name, text) for name, text in files.items()):
            folder = scratch / str(number)
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text)
        sys.path.insert(number, str(folder))


def _holds(file: Path, text: bytes) -> bool:
    try:
        return file.read_bytes() == text
    except OSError:
        return False


def actor_versions() -> dict[str, str]:
    """The versions of Oribi and of the installed libraries that actors use. Ray compares its own and Python's."""
    return {"oribi": oribi.__version__} | installed_versions(*_ACTING_LIBRARIES, *_ENV_LIBRARIES)


def refuse_other_versions(node: str, there: dict[str, str]) -> None:
    """Raises if a node has another version of a library, with which its envs or its policy could differ unnoticed.

    A library that only one side has is allowed, since an actor that needs it fails to import it.
    """
    here = actor_versions()
    if differing := [name for name in here if there.get(name, here[name]) != here[name]]:
        differences = ", ".join(f"{name} {there[name]} (the learner has {here[name]})" for name in differing)
        raise OribiError(f"The node {node} has {differences}. Install the learner's versions on every node.")


def to_bytes(value: Any, what: str) -> bytes:
    """Pickles a value of the user's for another process. `what` names the value in an error."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise OribiError(
            f"{what} cannot be sent over the cluster: {error}. Create such objects where they are used."
        ) from None


def from_bytes(pickled: bytes, what: str) -> Any:
    """The inverse of `to_bytes`, in another process."""
    try:
        return pickle.loads(pickled)
    except (Exception, SystemExit) as error:
        raise OribiError(f"{what} cannot be loaded: {error!r}. Install the same packages on every node.") from None

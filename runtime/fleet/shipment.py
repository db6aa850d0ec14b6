"""The user's own modules, for nodes that do not have them. What a script or a notebook defines travels in pickles.

Whether a node runs the same software as the learner. Ray itself compares its own version and Python's.

What the learner sends once for all its remote actors, and how anything of the user's travels.

A remote actor's end: the class that Ray runs. It imports JAX only once it has said that it is there.
"""

import contextlib
import dataclasses
import functools
import importlib.machinery
import importlib.metadata
import os
import pickle
import socket
import sys
import sysconfig
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

import oribi
from oribi.errors import OribiError
from oribi.types import Tree

if TYPE_CHECKING:
    from oribi.envs.batched import EnvEvents
    from oribi.runtime.fleet.node import PackedTrajectory
    from oribi.runtime.metrics import Hyperparameters
    from oribi.runtime.rollouts import Rollout


Sources = dict[str, dict[str, bytes]]  # by the folder that they are imported from, and by their path within it

_INSTALLED = {"site-packages", "dist-packages"}
_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)


def gather_sources() -> Sources:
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
    sources: Sources = defaultdict(dict)
    for (folder, _), own in files.items():
        if not any(file.name.endswith(_COMPILED) for file in own):  # Such a package must be installed on the nodes.
            sources[str(folder)] |= {str(file.relative_to(folder)): file.read_bytes() for file in own if file.is_file()}
    return dict(sources)


def make_importable(sources: Sources, scratch: Path) -> None:
    """Puts them first on `sys.path`: in place if this node has the very same files, and else as copies in `scratch`."""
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


Versions = dict[str, str]
_ACTING = ("jax", "jaxlib", "flax", "optax", "numpy", "pydantic", "cloudpickle")
_SIMULATING = ("gymnasium", "envpool", "ale-py", "mujoco")


@functools.cache
def installed_versions() -> Versions:
    """The versions of Oribi and of the installed libraries that actors use. None of the libraries is imported."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _ACTING + _SIMULATING}
    return {"oribi": oribi.__version__} | {name: each.version for name, each in found.items() if each}


def refuse_other_versions(node: str, there: Versions) -> None:
    """Raises if a node has another version of a library, with which its envs or its policy could differ unnoticed.

    A library that only one side has is let pass, since an actor that needs it fails to import it.
    """
    here = installed_versions()
    if differing := [name for name in here if there.get(name, here[name]) != here[name]]:
        differences = ", ".join(f"{name} {there[name]} (the learner has {here[name]})" for name in differing)
        raise OribiError(f"The node {node} has {differences}. Install the learner's versions on every node.")


@dataclasses.dataclass(frozen=True)
class Shipment:
    """It can be received before the user's modules are importable, and before JAX is."""

    sources: Sources
    jax_options: dict[str, Any]
    threads: int  # that JAX may use in one actor
    agent_and_recipes: bytes


def to_bytes(value: Any, what: str) -> bytes:
    """`what` names the value in a refusal."""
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


class Delivery(NamedTuple):
    """The answer to one call for an unroll."""

    packed: "PackedTrajectory"
    events: "EnvEvents"
    seconds: Counter[str]  # that it took, by activity


class ActorProcess:
    """Ray calls it from two threads, so that `close` can come in the middle of another method.

    The work is done in one thread of its own, because envs may be bound to theirs, as sqlite and OpenGL are.
    """

    def __init__(self) -> None:
        self._rollout: Rollout | None = None
        self._resources = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1)

    def introduce(self) -> tuple[str, Versions]:
        """The node's name, and its versions."""
        return socket.gethostname(), installed_versions()

    def open(self, shipment: Shipment, number: int, first_step: int, restarts: int, calls: list[bytes]) -> None:
        """Becomes the actor with that number, after so many before it were lost."""

        def job() -> None:
            scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="oribi-code-"))
            make_importable(shipment.sources, Path(scratch))
            os.environ.setdefault("PJRT_NPROC", str(shipment.threads))  # XLA would start one for each core of the node.
            from oribi.runtime.fleet.node import open_rollout

            self._rollout = open_rollout(shipment, number, first_step, restarts, calls)
            self._resources.callback(self._rollout.envs.close)

        self._thread.submit(job).result()

    def collect(self, params: Tree, hparams: "Hyperparameters") -> Delivery:
        """The next unroll of every env."""
        from oribi.runtime.fleet.node import collect_packed

        assert self._rollout
        return Delivery(*self._thread.submit(collect_packed, self._rollout, params, hparams).result())

    def call_envs(self, pickled_call: bytes) -> bytes:
        """Each env's result of an `EnvCall`."""
        assert self._rollout
        envs, (name, args, kwargs) = self._rollout.envs, from_bytes(pickled_call, "A call of the envs")
        return self._thread.submit(lambda: to_bytes(envs.call(name, *args, **kwargs), f"What {name} returned")).result()

    def close(self) -> None:
        """Cuts any unroll short, and closes the envs."""
        if self._rollout:
            self._rollout.interrupt()
        self._thread.submit(self._resources.close).result()

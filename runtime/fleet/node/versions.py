"""Whether a node runs the same software as the learner. Ray itself compares its own version and Python's."""

import importlib.metadata
import logging

import oribi
from oribi.errors import OribiError

Versions = dict[str, str]
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "envpool", "pydantic", "cloudpickle")
_log = logging.getLogger("oribi")


def installed_versions() -> Versions:
    """Those of Oribi and of the libraries that an actor uses. None of them is imported."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {"oribi": oribi.__version__} | {name: each.version if each else "none" for name, each in found.items()}


class VersionCheck:
    """Another version of Oribi is refused. Any other difference is named once, for the first node that has it."""

    def __init__(self) -> None:
        self._here = installed_versions()
        self._first_node_with: dict[str, object] = {}

    def compare(self, node: str, there: Versions) -> None:
        """Hears what a node has. Any thread may call this."""
        differences = ", ".join(
            f"{name} {there.get(name)} (the learner has {version})"
            for name, version in self._here.items()
            if there.get(name) != version
        )
        if there["oribi"] != self._here["oribi"]:
            raise OribiError(f"The node {node} has {differences}. Install the same version of Oribi on every node.")
        this_call = object()
        if differences and self._first_node_with.setdefault(differences, this_call) is this_call:
            _log.warning(f"The node {node} has {differences}. Its actors may fail, or act differently.")

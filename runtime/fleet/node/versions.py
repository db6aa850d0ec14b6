"""Whether a node runs the same software as the learner. Ray itself compares its own version and Python's."""

import functools
import importlib.metadata

import oribi
from oribi.errors import OribiError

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

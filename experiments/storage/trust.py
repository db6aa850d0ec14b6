"""Importing what a stored run names. The run may come from anyone, so its names are checked before anything runs.

docs/runs.md says exactly what is trusted.
"""

import functools
import importlib
import importlib.util
import re
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from oribi.envs.lookup import list_tasks
from oribi.errors import OribiError, first_line
from oribi.experiments.storage.run_folder import lies_in_a_run

_IMPORTS_ENV_OR_NETWORK_LIBRARY = re.compile(rb"^\s*(from|import) +(flax|gym|gymnasium)\b", re.MULTILINE)


def import_named_by_run(name: str, folder: Path) -> ModuleType:
    """Imports a module that a run in `folder` names, if it and each package above it are trusted."""
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts) or "__main__" in parts[1:]:
        raise OribiError(f"{name!r} is not a module that holds envs or networks")
    if parts[0] in sys.stdlib_module_names:
        raise OribiError(f"{name} belongs to Python's own library")
    for depth in range(1, len(parts) + 1):
        prefix = ".".join(parts[:depth])
        try:
            if prefix not in sys.modules:
                _check_before_import(prefix, importlib.util.find_spec(prefix), folder)
            module = importlib.import_module(prefix)
        except OribiError:
            raise
        except Exception as error:
            raise OribiError(f"{name} cannot be imported: {first_line(error)}") from None
    return module


def check_stored_env(name: str, folder: Path) -> None:
    """Raises unless each task in the name is an id, an env class, or a function of the user's own."""
    for task in list_tasks(name):
        module_name, _, attribute = task.rpartition(":")
        if ":" not in task:
            continue  # Only a registry can resolve it.
        found = _find_named_by_run(task, folder)
        if found is None and attribute not in gymnasium.registry:
            raise OribiError(f"{module_name} neither defines nor registers {attribute!r}")
        if not (found is None or _is_env_class(found) or _is_users_own(found, folder)):
            raise OribiError("it is neither an env class nor code of your own")


def stored_wrapper(name: str, folder: Path) -> Any:
    """What the name stands for. Raises unless that is a wrapper class, or a function of the user's own."""
    found = _find_named_by_run(name, folder)
    is_wrapper_class = isinstance(found, type) and issubclass(found, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    if not (is_wrapper_class or _is_users_own(found, folder)):
        raise OribiError("it is neither a wrapper class nor code of your own")
    return found


def _find_named_by_run(name: str, folder: Path) -> Any:
    """What "module:attribute" names, or None if the module has no such thing."""
    if _is_downloaded(Path.cwd(), folder):
        raise OribiError("the working directory, from which envs are imported, lies inside the run's folder")
    module_name, _, attribute = name.rpartition(":")
    module = import_named_by_run(module_name, folder)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        return None


def _check_before_import(name: str, spec: ModuleSpec | None, folder: Path) -> None:
    if spec is None:
        raise OribiError(f"{name} cannot be imported")
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    if any(_is_downloaded(place, folder) for place in places):
        raise OribiError(f"{name} lies inside a run's folder")
    is_top_level = "." not in name
    if is_top_level and any(map(_is_installed, places)) and not any(map(_builds_envs_or_networks, places)):
        raise OribiError(f"{name} is an installed package that uses neither gymnasium nor Flax")


def _builds_envs_or_networks(place: Path) -> bool:
    files = place.rglob("*.py") if place.is_dir() else [place]
    return any(_IMPORTS_ENV_OR_NETWORK_LIBRARY.search(file.read_bytes()) for file in files)


def _is_env_class(found: Any) -> bool:
    """By name, so that the old `gym` package's base class counts too."""
    bases = found.__mro__ if isinstance(found, type) else ()
    return any(f"{base.__module__}.{base.__name__}" in ("gymnasium.core.Env", "gym.core.Env") for base in bases)


def _is_users_own(found: Any, folder: Path) -> bool:
    """It counts where a function was defined, and not where it was imported to."""
    home = sys.modules.get(getattr(found, "__module__", None) or "")
    file = getattr(home, "__file__", None)
    if home is None or file is None or home.__name__.partition(".")[0] in (*sys.stdlib_module_names, "oribi"):
        return False
    return not (_is_installed(Path(file)) or _is_downloaded(Path(file), folder))


def _is_installed(path: Path) -> bool:
    homes = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return "site-packages" in path.parts or any(path.resolve().is_relative_to(Path(home).resolve()) for home in homes)


def _is_downloaded(path: Path, folder: Path) -> bool:
    """Before and after following links, since the folder may hold a link, or be reached by one."""
    return any(form.is_relative_to(folder) or lies_in_a_run(form) for form in (path.absolute(), path.resolve()))

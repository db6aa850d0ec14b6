"""What may be imported and called on the word of a stored run, which may come from anyone. See docs/runs.md."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np

from oribi.errors import OribiError, first_line
from oribi.experiments.storage.record import Record
from oribi.experiments.storage.run_folder import lies_in_a_run
from oribi.process import importing_from

# The installed modules, with all below them, that any run may name.
_LIBRARIES = ("oribi.networks", "flax.linen", "flax.nnx", "gymnasium.envs", "gymnasium.wrappers")
_WORD, _NAMES_A_PLACE = re.compile(r"\w[\w-]*"), re.compile(r"(path|dir|file|folder)s?$")


def remember_own_run(record: Record) -> None:
    """Notes that this account has itself run the code that a record names, with those arguments."""
    with contextlib.suppress(OSError):  # Without the note, the run is treated like anyone else's.
        _marker(record).parent.mkdir(parents=True, exist_ok=True)
        _marker(record).touch()


def is_own_run(record: Record) -> bool:
    """Whether this account has trained a run that names the same code, with the same arguments."""
    return os.path.exists(_marker(record))


def _marker(record: Record) -> Path:
    named = record.model_dump(include={"env", "env_kwargs", "env_data", "network", "policy_agent"})
    text = json.dumps([named, record.run.get("wandb_project")], sort_keys=True)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "oribi", "trained", hashlib.sha256(text.encode()).hexdigest())


def is_installed(file: str | Path) -> bool:
    """Whether a file belongs to Python's own library or to an installed package."""
    homes = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    path = Path(file).resolve()
    return "site-packages" in path.parts or any(path.is_relative_to(Path(home).resolve()) for home in homes)


@dataclasses.dataclass(frozen=True)
class Trust:
    """The checks for one stored run. Each raises with the end of a sentence, which says why not.

    Attributes:
        folder: the run, or the folder of runs that the user named. Nothing inside it is ever imported.
        is_own: as from `is_own_run`. Such a run may also name installed packages, and pass them any data.
    """

    folder: Path
    is_own: bool

    @classmethod
    def for_run(cls, record: Record, folder: Path) -> Self:
        """The checks for the run with that record."""
        return cls(folder, is_own_run(record))

    def find_class(self, name: str, is_right_kind: Callable[[Any], bool], kind: str) -> Any:
        """The class of a network's module or of an agent. It may also come from a module that is imported already."""
        module_name, _, attribute = name.partition(":")
        found = _attribute(sys.modules.get(module_name) or self._import(module_name), attribute)
        if not is_right_kind(found):
            raise OribiError(f"{name} cannot be imported" if found is None else f"{name} is not {kind}")
        return found

    def find_maker(self, name: str, base: Any) -> Any:
        """What makes an env or a wrapper, or None if the module has no such attribute. Of gymnasium, only a `base`."""
        if name.startswith("__main__:") or "<" in name:  # as in <locals> and <lambda>
            raise OribiError("it was put together in a script")
        if self._is_untrusted(Path.cwd()):
            raise OribiError("the working directory, from which envs are imported, lies inside the run's folder")
        module_name, _, attribute = name.rpartition(":")
        found = _attribute(self._import(module_name), attribute)
        is_listed = isinstance(found, type) and issubclass(found, base) and _is_listed(found.__module__)
        if not (found is None or self.is_own or is_listed or self._is_users_code(getattr(found, "step", found), found)):
            raise OribiError(f"{name} is neither code of your own nor such a class of gymnasium's")
        return found

    def refused_arguments(self, arguments: dict[str, Any], code: list[Any]) -> list[str]:
        """The names of the stored arguments that `code` may not get, because a library could open or start them."""
        if self.is_own or (code and all(map(self._is_users_code, code))):
            return []
        return [name for name, value in arguments.items() if _NAMES_A_PLACE.search(name) or not _is_inert(value)]

    def _import(self, name: str) -> ModuleType:
        parts = name.split(".")
        if not all(part.isidentifier() for part in parts) or "__main__" in parts:
            raise OribiError(f"{name!r} cannot be imported")
        if parts[0] in sys.stdlib_module_names:
            raise OribiError(f"{name} belongs to Python's own library")
        try:
            if _is_listed(name):
                return importlib.import_module(name)
            with importing_from(*[] if self._is_untrusted(Path.cwd()) else [os.getcwd()]):
                for depth in range(1, len(parts) + 1):  # Finding a module imports the packages above it.
                    self._check_place(".".join(parts[:depth]))
                return importlib.import_module(name)
        except OribiError:
            raise
        except Exception as error:
            raise OribiError(f"{name} cannot be imported: {first_line(error)}") from None

    def _check_place(self, name: str) -> None:
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise OribiError(f"{name} cannot be imported")
        for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            if self._is_untrusted(place) or (not self.is_own and self.folder.is_relative_to(place.resolve())):
                raise OribiError(f"{name} lies inside a run's folder, or came with it")
            if not self.is_own and (is_installed(place) or name.partition(".")[0] == "oribi"):
                raise OribiError(f"{name} is an installed package, and this account has not trained that run itself")

    def _is_users_code(self, *things: Any) -> bool:
        """Whether any was defined in the user's own code. Having been imported into it does not count."""
        for thing in things:
            name = getattr(thing.func if isinstance(thing, functools.partial) else thing, "__module__", None) or ""
            file = getattr(sys.modules.get(name), "__file__", None)
            is_library = not file or name.partition(".")[0] == "oribi" or is_installed(file)
            if name == "__main__" or not (is_library or self._is_untrusted(Path(file or ""))):
                return True
        return False

    def _is_untrusted(self, path: Path) -> bool:
        """Before and after following links, since the folder may hold a link, or be reached by one."""
        return any(
            form.is_relative_to(self.folder) or lies_in_a_run(form) for form in (path.absolute(), path.resolve())
        )


def _is_listed(module_name: str) -> bool:
    return any(f"{module_name}.".startswith(f"{library}.") for library in _LIBRARIES)


def _attribute(module: Any, path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)


def _is_inert(value: Any) -> bool:
    """Whether it holds only numbers, and single words that name no file."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "U" or _is_inert(value.tolist())
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_inert, value.items() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value)) and not os.path.lexists(value)
    return not isinstance(value, Path)

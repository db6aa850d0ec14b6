"""Modules that the user names as text, which may lie in the working directory."""

import importlib
import os
import sys
import traceback
from types import ModuleType

from oribi.envs import envpool_registry as registry
from oribi.errors import OribiError, is_interruption
from oribi.process import importing_from


def import_user_module(name: str) -> ModuleType:
    """Imports it, or says how to make it importable."""
    registry.stop_postponing()  # The user's code may use any of envpool's families.
    try:
        with importing_from(os.getcwd()):
            return importlib.import_module(name)
    except BaseException as error:
        if is_interruption(error):
            raise
        is_missing = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
        if is_missing or not name.partition(".")[0]:
            raise OribiError(
                f"The module {name!r} cannot be imported: {error}. Run from its folder, or add that to PYTHONPATH."
            ) from None
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise OribiError(f"Importing {name} failed at {where.filename}:{where.lineno}: {error!r}.") from error


def folders_to_import_from() -> tuple[str, ...]:
    """The working directory if a module has been imported from there, since env workers then need it too."""
    folder = os.getcwd()
    for name, module in sys.modules.copy().items():
        members = getattr(module, "__dict__", {}) if "." not in name and name != "__main__" else {}
        places = members.get("__path__") or [members.get("__file__")]
        if any(isinstance(place, str) and os.path.dirname(place) == folder for place in places):
            return (folder,)
    return ()

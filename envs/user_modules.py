"""Modules that the user names as text, which may lie in the working directory."""

import importlib
import os
import traceback
from types import ModuleType

from oribi.envs.backends.pool import registry
from oribi.errors import OribiError
from oribi.interruptions import is_interruption
from oribi.process import importing_from


def import_user_module(name: str) -> ModuleType:
    """Imports it, or says how to make it importable."""
    registry.stop_postponing()  # The user's code may use any of envpool's families.
    try:
        with importing_from(os.getcwd()):
            return importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise OribiError(
            f"The module {name!r} cannot be imported: {error}. Run from its folder, or add that to PYTHONPATH."
        ) from None
    except BaseException as error:
        if is_interruption(error):
            raise
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise OribiError(f"Importing {name} failed at {where.filename}:{where.lineno}: {error!r}.") from error

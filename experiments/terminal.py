"""Messages to the user: progress on standard error, and how to install a missing extra."""

import contextlib
import importlib.util
import sys

from oribi.errors import OribiError


def say(text: str) -> None:
    """Prints on standard error. If that is a closed pipe or a full disk, the work goes on unseen."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raises unless the `modules` of an optional extra are installed. None of them is imported."""
    for module in modules:
        # A folder of that name in the working directory would pass for a package, but has no origin.
        if not getattr(importlib.util.find_spec(module), "origin", None):
            raise OribiError(
                f"{purpose} needs {module}, which is not installed. Install Oribi with its extra {extra}: "
                f"in a clone, pip install '.[{extra}]'."
            )

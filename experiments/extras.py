"""Libraries that are installed only on request."""

import importlib.util

from oribi.errors import OribiError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raises unless those modules of the extra are installed. It imports none of them."""
    for module in modules:
        # A folder of that name in the working directory would pass for a package, but has no origin.
        if not getattr(importlib.util.find_spec(module), "origin", None):
            raise OribiError(
                f"{purpose} needs {module}, which is not installed. Install Oribi with its extra {extra}: "
                f"in a clone, pip install '.[{extra}]'."
            )

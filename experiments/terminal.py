"""Messages for whoever is watching."""

import contextlib
import sys


def say(text: str) -> None:
    """Prints on standard error. If that is a closed pipe or a full disk, the work goes on unseen."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)

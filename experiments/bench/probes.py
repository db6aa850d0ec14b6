"""What a group of measurements is: a file here with a function `probes(seconds, devices)`, which gives `Probe`s."""

import importlib
import json
from collections.abc import Callable
from typing import Any

from oribi.errors import OribiError, first_line

Finding = dict[str, Any]
Probe = tuple[Finding, Callable[[], Finding]]  # what is measured, and how
DEVICE_COUNTS = (1, 2, 4, 8)  # on which Atari is measured, as far as there are so many
MARK = "finding "  # Libraries print too.


def print_findings(group: str, seconds: float, devices: int | None) -> None:
    """Each as a line of JSON, as soon as it is made. One that fails stops no other."""
    for subject, measure in importlib.import_module(f"{__package__}.{group}").probes(seconds, devices):
        try:
            result = measure()
        except OribiError as error:
            result = {"passed": False, "error": str(error)}
        except Exception as error:
            result = {"passed": False, "error": f"{type(error).__name__}: {first_line(error)}"}
        print(MARK + json.dumps(subject | result), flush=True)

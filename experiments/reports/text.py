"""Users' text and numbers as a report shows them, and the warnings that it collects."""

import json
import logging
import re
from collections.abc import Iterable
from typing import Any

_log = logging.getLogger("oribi")


class Notes:
    """What a reader must know to trust the figures. Each note is also a warning."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, text: str) -> None:
        """Says it once, however often it is added."""
        if (line := readable(text)) not in self.lines:
            self.lines.append(line)
            _log.warning(line)


def readable(text: str) -> str:
    """One line that any file can hold. In an ASCII locale, paths and arguments arrive as undecoded bytes."""
    try:
        encoded = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        encoded = text.encode("utf-8", "replace")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", encoded.decode("utf-8", "replace"))


def show_value(value: Any) -> str:
    """A setting's value."""
    return readable(value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), sort_keys=True))


def show_pairs(settings: dict[str, Any]) -> str:
    """Settings as `name=value name=value`."""
    return " ".join(f"{readable(name)}={show_value(value)}" for name, value in sorted(settings.items()))


def show_number(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show_some(things: Iterable[object], most: int = 3) -> str:
    """The first few, and how many more there are."""
    names = [str(thing) for thing in things]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")

"""What a user says about an export."""

from collections.abc import Callable
from typing import Any

from oribi.settings import Settings


class ExportSettings(Settings):
    """The keywords of `export`, and the flags of `oribi export`."""

    greedy: bool = False
    """Take the most likely action, and need no noise."""
    wrapped: bool = False
    """Write the file for the env under the wrappers of training, which you then apply wherever it runs."""
    wrappers: tuple[Callable[..., Any] | str, ...] | None = None
    """Write the file for the env under these wrappers, in place of those of training."""
    env_kwargs: dict[str, Any] | None = None
    """Arguments for the env, as in an evaluation."""

    @classmethod
    def _title(cls) -> str:
        return "The export"

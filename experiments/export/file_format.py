"""The seam between a policy's program and a kind of file."""

import abc
from collections.abc import Callable

from oribi.experiments.export.ports import Arrays
from oribi.experiments.export.program import Program


class FileFormat(abc.ABC):
    """Making one raises if a library that it needs is missing."""

    @abc.abstractmethod
    def write(self, program: Program) -> bytes:
        """The file's contents."""

    @abc.abstractmethod
    def load(self, contents: bytes) -> Callable[[Arrays], Arrays]:
        """Such a file as a function, run in the way that its users will run it."""

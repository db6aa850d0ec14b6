"""StableHLO, as `jax.export` stores it with the names of its inputs and outputs."""

from collections.abc import Callable

import jax

from oribi.experiments.export.file_format import FileFormat
from oribi.experiments.export.ports import Arrays
from oribi.experiments.export.program import Program

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class StableHlo(FileFormat):
    """One file serves every platform."""

    def write(self, program: Program) -> bytes:
        return bytes(jax.export.export(jax.jit(program.run), platforms=_PLATFORMS)(program.inputs).serialize())

    def load(self, contents: bytes) -> Callable[[Arrays], Arrays]:
        return jax.jit(jax.export.deserialize(bytearray(contents)).call)

"""Named NumPy arrays in an orbax checkpoint. orbax is slow to import, so import this file only to use it."""

import concurrent.futures
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


class _Handler(ocp.type_handlers.NumpyHandler):
    """When one array fails, orbax abandons the others in flight, and each prints a traceback later. This does not.

    orbax has no public hook for a single write, so this overrides a private one. A test fails if that changes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.write_errors: list[Exception] = []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        for info in infos:
            arrays += await super().deserialize([info])
        return arrays

    async def _open_and_write(self, *args: Any, **kwargs: Any) -> None:
        # Writes stay concurrent: one by one, they take four times as long and make two files an array.
        try:
            await super()._open_and_write(*args, **kwargs)
        except Exception as error:
            self.write_errors.append(error)


def _checkpointer(handler: _Handler) -> ocp.Checkpointer:
    """One that waits for no other host. The state is the same on all, so any can write or read it alone."""
    rank = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, handler),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # orbax warns without it.
    )
    trees = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=handlers)
    return ocp.Checkpointer(trees, multiprocessing_options=alone)


@contextlib.contextmanager
def _plain_os_errors() -> Iterator[None]:
    """tensorstore names a cause such as a full disk only after several lines of paths."""
    try:
        yield
    except ValueError as error:
        if found := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise


@_plain_os_errors()
def save(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """If this raises, the folder may look whole and must be thrown away."""
    handler = _Handler()
    try:
        _checkpointer(handler).save(folder, arrays)
    finally:
        if handler.write_errors:
            raise handler.write_errors[0]


@_plain_os_errors()
def restore(folder: Path) -> dict[str, np.ndarray]:
    """The arrays that `save` wrote there."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # A notebook's event loop would be in orbax's way.
        return thread.submit(lambda: _checkpointer(_Handler()).restore(folder)).result()

"""Parameters in Ray's object store."""

import threading
from collections import deque
from typing import Any, NamedTuple

import jax

from oribi.runtime.fleet.connection import connected_ray
from oribi.runtime.hardware.placement import first_replica
from oribi.trees import Tree


class Version(NamedTuple):
    """One set of parameters."""

    params: Tree  # as the learner has them
    reference: Any  # Ray's
    size: int  # in bytes


class ParameterStore:
    """Each version is put when the first actor wants it, and once. Ray frees it after the `kept` latest have passed."""

    def __init__(self, kept: int) -> None:
        self._versions: deque[Version] = deque(maxlen=kept)
        self._putting = threading.Lock()

    def find(self, params: Tree) -> Version:
        """The version that holds those of a snapshot. Any thread may call this."""
        with self._putting:
            for version in self._versions:
                if version.params is params:
                    return version
            on_host = jax.device_get(first_replica(params))
            size = sum(array.nbytes for array in jax.tree.leaves(on_host))
            self._versions.append(Version(params, connected_ray().put(on_host), size))
            return self._versions[-1]

    def clear(self) -> None:
        """Lets go of them all."""
        self._versions.clear()

"""What the stateful parts of a run have in common: each saves, restores and reports its own state."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from oribi.runtime.hardware.hosts import Hosts
from oribi.trees import Tree

ENV_STATES, REPLAY = "env_states", "replay"  # the kinds of array that each host saves for itself
HostArrays = Callable[[], dict[str, np.ndarray]]  # fetches such arrays, which may be the live ones


@dataclasses.dataclass(frozen=True)
class State:
    """A component's share of a checkpoint. The names in it belong to the stored format."""

    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON; those of rank 0 are kept
    arrays: dict[str, Tree] = dataclasses.field(default_factory=dict)  # copies, the same on every host
    env_states: HostArrays | None = None
    replay: HostArrays | None = None


class StoredState(Protocol):
    """A checkpoint, from which each component takes what it put there."""

    @property
    def numbers(self) -> dict[str, Any]:
        """Those of all components."""

    def read_arrays(self, shapes: dict[str, Tree]) -> dict[str, Tree]:
        """The stored arrays in the structure of `shapes`. Any that does not fit is refused."""

    def read_host_arrays(self, kind: str, into: dict[str, np.ndarray]) -> bool:
        """Overwrites the arrays with this host's of that kind. If it returns false, they may hold anything."""


class Component:
    """By default it has nothing to save and nothing to report."""

    def get_state(self) -> State:
        """What `set_state` needs to go on from here. Calling it changes nothing, and launches no device code."""
        return State()

    def set_state(self, stored: StoredState) -> None:
        """Goes on from a checkpoint. It is called before training starts."""

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        """Counts so far, and means since the last call. All of `hosts` call this together."""
        return {}

    def abandon(self) -> None:
        """Stops waiting for work on the devices, which a lost host may block for ever."""

    def describe(self) -> dict[str, str]:
        """Rows of its own for the table at the start of a run."""
        return {}

    def profile(self) -> dict[str, str]:
        """Rows of its own for the profile."""
        return {}

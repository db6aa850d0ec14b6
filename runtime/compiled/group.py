"""Runs that advance together in one compiled program. A single run is a group of one."""

import math
import time
from collections.abc import Callable
from typing import Protocol

import jax

from oribi.runtime.compiled.orders import Orders, room_for
from oribi.runtime.compiled.program import Program
from oribi.runtime.compiled.rounds import Log, RunState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.steering import Steering, check_same_changes
from oribi.trees import Tree

_SECONDS_PER_CALL = 1.0  # A signal is answered only between calls.


class Member(Protocol):
    """What a group needs of each run."""

    steering: Steering

    def first_state(self) -> RunState:
        """This host's share, when training starts."""

    def orders(self, points: int) -> Orders:
        """For the next call, with schedules of so many points."""

    def hear(self, log: Log, rounds: int) -> None:
        """Takes this host's share of the log of a call."""


class Group:
    """It holds the state on the devices, from `warm_up` on. Where one call ends changes no result."""

    def __init__(self, program: Program, hosts: Hosts, steps_per_round: int, most_rounds: int) -> None:
        self.members: list[Member] = []
        self._program, self._hosts = program, hosts
        self._steps_per_round, self._most_rounds = steps_per_round, most_rounds
        self._state: RunState | None = None
        self._fetched: dict[str, Tree] = {}
        self._affordable_rounds = 1

    @property
    def started(self) -> bool:
        """Whether the state is here, and no longer with the members."""
        return self._state is not None

    def warm_up(self) -> None:
        """Takes over the members' states and compiles, by a call of no rounds, unless that has been done."""
        if self._state is None:
            first = self._program.place([member.first_state() for member in self.members])
            self._state, _ = self._program.train(first, self._orders(), rounds=0)

    def advance(self, steps: int, signal: Callable[[], int], report_wanted: bool = False) -> tuple[int, bool]:
        """One call, which stops short of so many steps or at the first round past them. All hosts call this together.

        Returns any signal that has reached a host, in which case nothing is done, and whether any wants a report.
        """
        wishes = {"signal": signal(), "report": report_wanted, "changes": self.members[0].steering.checksum}
        by_host = self._hosts.gather(rounds=self._affordable_rounds, **wishes)
        check_same_changes(by_host["changes"])
        if not by_host["signal"].any():
            affordable = 1 if by_host["report"].any() else int(by_host["rounds"].min())
            self._call(min(math.ceil(steps / self._steps_per_round), affordable))
        return int(by_host["signal"].max()), bool(by_host["report"].any())

    def release(self) -> None:
        """Frees the devices' memory, once every member has been saved and its policy has been taken."""
        self._state, self._fetched = None, {}

    def part_of(self, member: Member, name: str) -> Tree:
        """This host's share of the part of that run's `RunState` with that name, in NumPy arrays."""
        assert self._state is not None
        if name not in self._fetched:
            self._fetched[name] = self._program.fetch(self._state, name)
        index = next(index for index, other in enumerate(self.members) if other is member)
        return jax.tree.map(lambda x: x[index, ...], self._fetched[name])

    def _orders(self) -> list[Orders]:
        points = room_for([schedule for member in self.members for schedule in member.steering.schedules])
        return [member.orders(points) for member in self.members]

    def _call(self, rounds: int) -> None:
        assert self._state is not None
        began = time.monotonic()
        self._state, log = self._program.train(self._state, self._orders(), rounds)
        self._fetched = {}
        affordable = int(rounds * _SECONDS_PER_CALL / (time.monotonic() - began))
        self._affordable_rounds = max(1, min(affordable, self._most_rounds))
        for index, member in enumerate(self.members):
            member.hear(jax.tree.map(lambda x, index=index: x[index], log), rounds)

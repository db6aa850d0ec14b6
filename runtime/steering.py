"""An agent's float settings over a run: their schedules, and the changes that a user makes.

Compiled code gets their present values as an argument, so a change compiles nothing.
"""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from oribi.agents import Agent
from oribi.errors import OribiError, RunFailed
from oribi.runtime.component import Component
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.monitoring.progress import ZERO_CLOCK, Clock, Progress
from oribi.schedules import Schedule, is_float_setting
from oribi.steps import Array

if TYPE_CHECKING:
    from oribi.runtime.float_use import FloatUse


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatSettings:
    """Their values in one array, which is faster to pass than a dozen."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Array


def traced_agent(agent: Agent, clock: Clock) -> Agent:
    """The agent as compiled code sees it, with the values that the clock carries."""
    if clock.settings is None:
        return agent
    return with_values(agent, dict(zip(clock.settings.names, clock.settings.values, strict=True)))


def with_values(agent: Agent, values: dict[str, Any]) -> Agent:
    """A copy with those settings, which are not validated. Its cached properties are computed anew."""
    copy = agent.model_copy()
    for name in cached_properties(type(agent)):
        vars(copy).pop(name, None)
    vars(copy).update(values)
    return copy


@functools.cache
def cached_properties(kind: type) -> list[str]:
    """The names of a class's `functools.cached_property`s."""
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    return [name for name, member in members if isinstance(member, functools.cached_property)]


def agent_at(agent: Agent, step: int) -> Agent:
    """The agent with each schedule replaced by its value at that step."""
    scheduled = {name: value.at(step) for name, value in agent if isinstance(value, Schedule)}
    return with_values(agent, scheduled) if scheduled else agent


def float_names(agent: Agent) -> list[str]:
    """Its float settings that are not None."""
    fields = type(agent).model_fields
    return [name for name, value in agent if is_float_setting(fields[name].annotation) and value is not None]


def with_settings(clock: Clock, agent: Agent, names: Sequence[str]) -> Clock:
    """The clock with those settings of an agent that has no schedules."""
    values = np.array([getattr(agent, name) for name in names], np.float32)
    return clock._replace(settings=FloatSettings(tuple(names), values))


class Steering(Component):
    """The agent's settings at the present step."""

    def __init__(self, agent: Agent, floats: "FloatUse", progress: Progress) -> None:
        self._agent, self.floats, self._traced, self._progress = agent, floats, tuple(floats.traced), progress
        self._first = agent_at(agent, 0)
        self._steered = {name: None for name, value in agent if isinstance(value, Schedule)}
        self._check(agent, list(self._steered))
        self._packed: tuple[Agent | None, FloatSettings | None] = None, None  # the last agent, and its settings
        self.checksum = 0  # of the changes so far, which all hosts must make alike

    def set(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Replaces settings with numbers or schedules, and returns those as validated. It changes all or none."""
        changed = self._agent.replace(**changes)
        self._check(changed, list(changes))
        validated = {name: getattr(changed, name) for name in changes}
        self._agent = with_values(self._agent, validated)
        self._steered |= dict.fromkeys(changes)
        self.checksum = zlib.crc32(repr(sorted(validated.items())).encode(), self.checksum)
        return validated

    def check_effect(self, names: Iterable[str]) -> None:
        """Raises unless changes of those float settings would take effect.

        `set` does not ask this, because it also repeats the changes that a stored run has made.
        """
        for name in names:
            if name in float_names(self._first) and (reason := self.floats.why_fixed(name)):
                raise OribiError(f"{name} cannot change during a run, because {reason}.")

    @property
    def agent(self) -> Agent:
        """The agent at the present step, with plain numbers."""
        return agent_at(self._agent, self._progress.steps) if self._steered else self._agent

    @property
    def clock(self) -> Clock:
        """The steps so far, and the settings there."""
        if (agent := self.agent) is not self._packed[0]:
            self._packed = agent, with_settings(ZERO_CLOCK, agent, self._traced).settings
        return self._progress.clock._replace(settings=self._packed[1])

    @property
    def schedules(self) -> list[Schedule]:
        """One for each of the `traced` settings, for code that works out their values by itself."""
        values = [getattr(self._agent, name) for name in self._traced]
        return [value if isinstance(value, Schedule) else Schedule([(0, value)]) for value in values]

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        agent = self.agent
        return {f"setting/{name}": getattr(agent, name) for name in self._steered}

    def _check(self, agent: Agent, names: list[str]) -> None:
        for name in names:
            if reason := self._reason_against(agent, name):
                raise OribiError(f"{name} cannot change during a run, because {reason}.")

    def _reason_against(self, agent: Agent, name: str) -> str | None:
        kind, value = type(agent), getattr(agent, name)
        if not is_float_setting(kind.model_fields[name].annotation):
            return f"only float settings can. Those are {', '.join(self._traced)}"
        if value is None or getattr(self._first, name) is None:
            return "switching it on or off would change the compiled code. Start the run with a value for it"
        if name not in self._traced:
            return self.floats.why_fixed(name)
        steps = [step for step, _ in value] if isinstance(value, Schedule) else [0]
        if any(structure_of(agent_at(agent, step)) != structure_of(self._first) for step in steps):
            return "it decides the agent's outputs, its passes or the sizes of its replay"
        return None


def check_same_changes(checksums: np.ndarray) -> None:
    """Raises unless every host's `Steering.checksum` is the same."""
    if len(set(checksums)) > 1:
        raise RunFailed("The hosts' settings differ. Call trainer.set on every host, with the same values.")


def structure_of(agent: Agent) -> tuple[Any, ...]:
    """What compiled code takes for fixed, and a float setting might decide."""
    agent = agent_at(agent, 0)
    replay = agent.replay()
    sizes = replay and (replay.capacity, replay.min_size, replay.period, replay.burn_in, replay.batches_at_once)
    return agent.outputs(), tuple(agent.passes()), sizes, replay and replay.ratio is None

"""An agent's float settings over a run: their schedules, and the changes that a user makes.

Compiled code gets their present values as an argument, so a change compiles nothing.
"""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from oribi.agents import Agent
from oribi.errors import OribiError, RunFailed
from oribi.runtime.component import Component
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.monitoring.progress import ZERO_CLOCK, Clock, Progress
from oribi.schedules import Schedule, is_float_setting
from oribi.steps import Array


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
    return agent.model_copy(update=dict(zip(clock.settings.names, clock.settings.values, strict=True)))


def agent_at(agent: Agent, step: int) -> Agent:
    """The agent with each schedule replaced by its value at that step."""
    scheduled = {name: value.at(step) for name, value in agent if isinstance(value, Schedule)}
    return agent.model_copy(update=scheduled) if scheduled else agent


def float_names(agent: Agent) -> list[str]:
    """Its float settings that are not None."""
    fields = type(agent).model_fields
    return [name for name, value in agent if is_float_setting(fields[name].annotation) and value is not None]


def with_settings(clock: Clock, agent: Agent, names: Sequence[str]) -> Clock:
    """The clock with those settings of an agent that has no schedules."""
    values = np.array([getattr(agent, name) for name in names], np.float32)
    return clock._replace(settings=FloatSettings(tuple(names), values))


def find_traceable(agent: Agent, trace: Callable[[Clock], object]) -> list[str]:
    """The float settings that the agent's code can take as traced values, given that it cannot take all.

    A user's loss may branch on one, or hand it to NumPy. Such a setting is compiled in, as a constant.
    """

    def traceable(names: list[str]) -> list[str]:
        try:
            trace(with_settings(ZERO_CLOCK, agent, names))
        except Exception:
            return in_halves(names) if len(names) > 1 else []
        return names

    def in_halves(names: list[str]) -> list[str]:
        return traceable(names[: len(names) // 2]) + traceable(names[len(names) // 2 :])

    return in_halves(float_names(agent))


class Steering(Component):
    """`traced` names the settings that compiled code takes as arguments. No other can change."""

    def __init__(self, agent: Agent, traced: Sequence[str], progress: Progress) -> None:
        self._agent, self._traced, self._progress = agent, tuple(traced), progress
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
        self._agent = self._agent.model_copy(update=validated)
        self._steered |= dict.fromkeys(changes)
        self.checksum = zlib.crc32(repr(sorted(validated.items())).encode(), self.checksum)
        return validated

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
            return f"{kind.__name__} needs it as a Python number, as in an `if`. Compute with jax.numpy instead"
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
    sizes = replay and (replay.capacity, replay.period, replay.burn_in, replay.batches_at_once, replay.ratio is None)
    return agent.outputs(), tuple(agent.passes()), sizes

"""Hyperparameters: the step count and the agent's float settings, as arguments of compiled code.

Compiled code is made for one agent, and calls `traced_agent` to put the present values into a copy of it. So a new
value compiles nothing. `scheduler.py` decides which settings are passed in this way, and what their values are.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from oribi.agents import Agent
from oribi.settings import Schedule, is_float_setting
from oribi.types import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatSettings:
    """The values of some float settings in one array, which is faster to pass than a dozen."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Array

    @classmethod
    def of(cls, agent: Agent, names: Sequence[str]) -> "FloatSettings":
        """The named settings of an agent that has no schedules."""
        return cls(tuple(names), np.array([getattr(agent, name) for name in names], np.float32))


class Hyperparameters(NamedTuple):
    """All that changes over a run and is not learned, in float32."""

    steps: Array
    progress: Array  # from 0 to 1
    settings: FloatSettings | None = None

    def only(self, names: tuple[str, ...]) -> "Hyperparameters":
        """A copy that carries only the named settings."""
        if self.settings is None or names == self.settings.names:
            return self
        indices = np.array([self.settings.names.index(name) for name in names], int)
        return self._replace(settings=FloatSettings(names, self.settings.values[indices]))


ZERO_HPARAMS = Hyperparameters(np.float32(0), np.float32(0))


def traced_agent(agent: Agent, hparams: Hyperparameters) -> Agent:
    """The agent as compiled code sees it, with the settings that `hparams` carries."""
    if hparams.settings is None:
        return agent
    return with_values(agent, dict(zip(hparams.settings.names, hparams.settings.values, strict=True)))


def agent_at(agent: Agent, step: int) -> Agent:
    """The agent with each schedule replaced by its value at that step."""
    scheduled = {name: value.at(step) for name, value in agent if isinstance(value, Schedule)}
    return with_values(agent, scheduled) if scheduled else agent


def with_values(agent: Agent, values: dict[str, Any]) -> Agent:
    """A copy of the agent with those settings, which are not validated. Its cached properties are computed anew."""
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


def float_names(agent: Agent) -> list[str]:
    """The names of the agent's float settings that are not None."""
    fields = type(agent).model_fields.items()
    return [name for name, field in fields if is_float_setting(field.annotation) and getattr(agent, name) is not None]


def structure_of(agent: Agent, compiled: bool = True) -> tuple[Any, ...]:
    """The shapes that an agent builds into a run, and that a float setting might decide.

    The share of a batch that is replayed is such a shape only in the `compiled` loop.
    """
    agent = agent_at(agent, 0)
    structure = agent.outputs(), tuple(agent.passes())
    if (replay := agent.replay()) is None:
        return structure
    sizes = replay.capacity, replay.min_size, replay.period, replay.burn_in, replay.batches_at_once
    return *structure, sizes, replay.ratio is None, compiled and replay.fraction

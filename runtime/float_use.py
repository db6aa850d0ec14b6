"""What an agent's code does with each of its float settings, found by recording what it reads.

A setting that only the traced step reads can follow a schedule, be set, and differ between the runs of one program.
One that is read before that step, or is needed as a Python number, is fixed. One that is never read has no effect.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from oribi.agents import Agent, Context
from oribi.errors import OribiError
from oribi.networks.building.own_parts import OwnParts
from oribi.networks.built_model import BuiltModel
from oribi.runtime.blame import blaming
from oribi.runtime.monitoring.progress import ZERO_CLOCK, Clock
from oribi.runtime.steering import cached_properties, float_names, traced_agent, with_settings, with_values
from oribi.settings import Settings, watching_reads
from oribi.trees import Tree
from oribi.waiting import Result


@dataclasses.dataclass
class FloatUse:
    """The roles of the float settings of an agent that has no schedules."""

    agent: Agent
    model: BuiltModel
    traced: list[str]  # those that compiled code takes as arguments
    read_in_step: set[str]  # those of `traced` that it reads

    @functools.cached_property
    def fixed(self) -> dict[str, str]:
        """The settings whose values are built into the run, each with the reason."""
        agent, model, kind = self.agent, self.model, type(self.agent).__name__
        hooks: dict[str, Callable[[Agent], object]] = {
            "outputs": lambda agent: agent.outputs(),
            "passes": lambda agent: agent.passes(),
            "network_needs": lambda agent: agent.network_needs(model.spaces, model.network),
            "own_parts": lambda agent: jax.eval_shape(OwnParts(agent.own_parts(model)).init, jax.random.key(0)),
            "initial_state": lambda agent: jax.eval_shape(functools.partial(agent.initial_state), model.param_shapes),
        }
        as_a_number = f"{kind} needs it as a Python number, as in an `if`. Compute with jax.numpy instead"
        reasons = {name: as_a_number for name in float_names(agent) if name not in self.traced}
        for name in self.traced:
            if _derives_from(agent, name):
                reasons[name] = f"{kind} derives another value from it when it is made. Compute that in a property"
        for hook, call in hooks.items():
            reason = f"{kind}.{hook} reads it, which happens only at the start. Start a new run with that value"
            reasons |= dict.fromkeys(self._read_by(call), reason)
        return reasons

    @functools.cached_property
    def unread(self) -> set[str]:
        """The settings that nothing in this run reads."""
        return set(self.traced) - self.read_in_step - self._read_by(lambda agent: agent.replay()) - set(self.fixed)

    def why_fixed(self, name: str) -> str | None:
        """The reason why a change of that setting would not take effect, if there is one."""
        unread = "nothing in this run reads it. Leave it out, or switch on the part that uses it"
        return unread if name in self.unread else self.fixed.get(name)

    def _read_by(self, call: Callable[[Agent], object]) -> set[str]:
        agent, read = with_values(self.agent, {}), set[str]()
        with watching_reads(lambda kind, name, _: read.add(name) if issubclass(kind, Agent) else None):
            call(agent)
        return read & set(float_names(agent))


def trace_with_settings(agent: Agent, model: BuiltModel, trace: Callable[[Clock], Result]) -> tuple[FloatUse, Result]:
    """Traces with as many of the agent's float settings on the clock as its code can take."""

    def attempt(names: list[str]) -> Result:
        clock = with_settings(ZERO_CLOCK, agent, names)
        result = trace(clock)
        if not type(agent).__module__.startswith("oribi."):
            jax.eval_shape(functools.partial(_act_as_a_saved_policy, agent, model), model.param_shapes, clock)
        return result

    def traceable(names: list[str]) -> list[str]:
        """Halves them until it has found those on which tracing fails, such as one in an `if`."""
        try:
            attempt(names)
        except Exception:
            return in_halves(names) if len(names) > 1 else []
        return names

    def in_halves(names: list[str]) -> list[str]:
        return traceable(names[: len(names) // 2]) + traceable(names[len(names) // 2 :])

    with _recording_traced_reads() as read:
        traced = float_names(agent)
        try:
            result = attempt(traced)
        except Exception:
            with blaming(agent):
                attempt([])  # If it fails with plain numbers too, the fault is another.
                traced = in_halves(traced)
                result = attempt(traced)
    return FloatUse(agent, model, traced, read & set(traced)), result


@contextlib.contextmanager
def _recording_traced_reads() -> Iterator[set[str]]:
    read = set[str]()

    def note(kind: type[Settings], name: str, value: Any) -> None:
        # `dict(self)` and `model_dump` read all settings through `__dict__`. A cached property only looks for itself.
        values = value if name == "__dict__" and not cached_properties(kind) else {name: value}
        read.update(name for name, value in values.items() if isinstance(value, jax.core.Tracer))

    with watching_reads(note):
        yield read


def _act_as_a_saved_policy(agent: Agent, model: BuiltModel, params: Tree, clock: Clock) -> None:
    """Calls the methods that evaluations use, which may read settings that training does not."""
    agent, rows = traced_agent(agent, clock), model.EXAMPLE_ROWS
    prediction, _ = model.step(params, model.spec.blank_step(rows), model.blank_memory(rows))
    for greedy in (False, True):
        context = Context(clock.steps, clock.progress, jax.random.key(0), jnp.ones(rows), False, greedy)
        action, _ = agent.act(prediction, context)
    agent.unscaled_value(agent.learned_value(prediction, action.reshape(rows, -1).astype(jnp.float32)))


def _derives_from(agent: Agent, name: str) -> bool:
    """Whether a validator or `model_post_init` computes anything else from that setting."""
    kind = type(agent)
    if kind.__module__.startswith("oribi."):
        return False

    def all_else(given: dict[str, Any], value: Any) -> str:
        made = kind(**given | {name: value})
        described = repr(({key: x for key, x in vars(made).items() if key != name}, made.__pydantic_private__))
        return re.sub(r" at 0x\w+", "", described)

    value, settings = getattr(agent, name), {key: getattr(agent, key) for key in kind.model_fields}
    for given, other in itertools.product((settings, {}), (value / 2, 2 * value + 1e-3)):
        with contextlib.suppress(OribiError):  # That value is out of the setting's range.
            if all_else(given, other) != all_else(given, value):
                return True
    return False

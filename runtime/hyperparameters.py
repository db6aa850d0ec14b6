"""An agent's float settings over a run: their schedules, and the changes that a user makes.

Compiled code gets their present values as an argument, so a change compiles nothing.

What an agent's code does with each of its float settings, found by recording what it reads.

A setting that only the traced step reads can follow a schedule, be set, and differ between the runs of one program.
One that is read before that step, or is needed as a Python number, is fixed. One that is never read has no effect.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent, Context
from oribi.errors import OribiError, RunFailed
from oribi.networks.built_model import BuiltModel, OwnParts
from oribi.process import Result
from oribi.runtime.component import Component, blaming
from oribi.runtime.hosts import Hosts
from oribi.runtime.metrics import ZERO_HPARAMS, Hyperparameters, Progress
from oribi.settings import Schedule, Settings, is_float_setting, watching_reads
from oribi.types import Array, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatSettings:
    """Their values in one array, which is faster to pass than a dozen."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Array


def traced_agent(agent: Agent, hparams: Hyperparameters) -> Agent:
    """The agent as compiled code sees it, with the values that the clock carries."""
    if hparams.settings is None:
        return agent
    return with_values(agent, dict(zip(hparams.settings.names, hparams.settings.values, strict=True)))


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


def with_settings(hparams: Hyperparameters, agent: Agent, names: Sequence[str]) -> Hyperparameters:
    """The clock with those settings of an agent that has no schedules."""
    values = np.array([getattr(agent, name) for name in names], np.float32)
    return hparams._replace(settings=FloatSettings(tuple(names), values))


class Scheduler(Component):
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
    def hparams(self) -> Hyperparameters:
        """The steps so far, and the settings there."""
        if (agent := self.agent) is not self._packed[0]:
            self._packed = agent, with_settings(ZERO_HPARAMS, agent, self._traced).settings
        return self._progress.hparams._replace(settings=self._packed[1])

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
    """Raises unless every host's `Scheduler.checksum` is the same."""
    if len(set(checksums)) > 1:
        raise RunFailed("The hosts' settings differ. Call trainer.set on every host, with the same values.")


def structure_of(agent: Agent) -> tuple[Any, ...]:
    """What compiled code takes for fixed, and a float setting might decide."""
    agent = agent_at(agent, 0)
    replay = agent.replay()
    sizes = replay and (replay.capacity, replay.min_size, replay.period, replay.burn_in, replay.batches_at_once)
    return agent.outputs(), tuple(agent.passes()), sizes, replay and replay.ratio is None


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


def trace_with_settings(
    agent: Agent, model: BuiltModel, trace: Callable[[Hyperparameters], Result]
) -> tuple[FloatUse, Result]:
    """Traces with as many of the agent's float settings on the clock as its code can take."""

    def attempt(names: list[str]) -> Result:
        hparams = with_settings(ZERO_HPARAMS, agent, names)
        result = trace(hparams)
        if not type(agent).__module__.startswith("oribi."):
            jax.eval_shape(functools.partial(_act_as_a_saved_policy, agent, model), model.param_shapes, hparams)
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


def _act_as_a_saved_policy(agent: Agent, model: BuiltModel, params: Tree, hparams: Hyperparameters) -> None:
    """Calls the methods that evaluations use, which may read settings that training does not."""
    agent, rows = traced_agent(agent, hparams), model.EXAMPLE_ROWS
    prediction, _ = model.step(params, model.spec.dummy_step(rows), model.initial_memory(rows))
    for greedy in (False, True):
        context = Context(hparams.steps, hparams.progress, jax.random.key(0), jnp.ones(rows), False, greedy)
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

"""The agent's float settings over a run: their schedules, and the changes that a user makes with `set`.

A setting that changes must be traced, which means that compiled code takes it as an argument. All floats of Oribi's
own agents are traced. A float of a user's class is traced only if it has a schedule, differs between the runs of one
program, or has been set. Its other floats stay Python numbers, so its code can test them in an `if`. On
several GPUs, where compiling in mid-run could hang, all that can be traced are traced from the start.

`Scheduler` holds the present values. It asks `FloatRoles` whether a change could take effect, and refuses it if not.
"""

import contextlib
import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.agent import make_batch
from oribi.errors import OribiError, RunFailed
from oribi.networks.built_model import BuiltModel, OwnParts
from oribi.runtime import trajectories
from oribi.runtime.act import compile_act, trace_act
from oribi.runtime.checks import trace_evaluation
from oribi.runtime.component import Component, blaming
from oribi.runtime.gradient import AXIS, Chunking
from oribi.runtime.hosts import Hosts
from oribi.runtime.hyperparameters import (
    ZERO_HPARAMS,
    FloatSettings,
    Hyperparameters,
    agent_at,
    cached_properties,
    float_names,
    structure_of,
    traced_agent,
    with_values,
)
from oribi.runtime.learn import LearnerState, WholeBatch, compile_initial_state, learn
from oribi.runtime.metrics import Progress
from oribi.runtime.reuse import is_built_in, reusable, without_floats
from oribi.settings import Schedule, Settings, is_float_setting, watching_reads


def traced_names(agents: Sequence[Agent]) -> list[str]:
    """The float settings that a program for these agents traces from its start."""

    def changes(name: str) -> bool:
        values = {getattr(agent, name) for agent in agents}
        return len(values) > 1 or isinstance(values.pop(), Schedule)

    names = float_names(agents[0])
    return names if is_built_in(agents[0]) else list(filter(changes, names))


class Scheduler(Component):
    """The agent's settings at the present step of a run."""

    def __init__(self, agent: Agent, floats: "FloatRoles", traced: Sequence[str], progress: Progress) -> None:
        self.floats, self.traced, self.progress = floats, tuple(traced), progress
        self.checksum = 0  # of the changes so far, which all hosts must make alike
        self._agent, self._first = agent, agent_at(agent, 0)
        self._float_names = float_names(agent)
        self._changing = {name: None for name, value in agent if isinstance(value, Schedule)}  # in order, for reports
        self._packed: tuple[Agent | None, FloatSettings | None] = None, None  # the last agent, and its traced settings
        _refuse_any(self._changing, functools.partial(self._why_impossible, agent))

    def set(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Replaces settings with numbers or schedules, and returns those as validated. It changes all or none."""
        changed = self._agent.replace(**changes)
        _refuse_any(changes, functools.partial(self._why_impossible, changed))
        validated = {name: getattr(changed, name) for name in changes}
        self._agent = with_values(self._agent, validated)
        self._changing |= dict.fromkeys(changes)
        self.traced = tuple(name for name in self._float_names if name in self.traced or name in changes)
        self.checksum = zlib.crc32(repr(sorted(validated.items())).encode(), self.checksum)
        return validated

    def check_effect(self, names: Iterable[str]) -> None:
        """Raises unless changes of those float settings would take effect.

        `set` does not ask this, because it also repeats the changes that a stored run has made.
        """
        _refuse_any((name for name in names if name in self._float_names), self.floats.why_no_effect)

    @property
    def agent(self) -> Agent:
        """The agent at the present step, with plain numbers."""
        return agent_at(self._agent, self.progress.steps) if self._changing else self._agent

    @property
    def hparams(self) -> Hyperparameters:
        """The steps so far, and the values of the traced settings there."""
        if (agent := self.agent) is not self._packed[0]:
            self._packed = agent, FloatSettings.of(agent, self.traced)
        steps = self.progress.steps
        return Hyperparameters(np.float32(steps), np.float32(steps / self.progress.total_steps), self._packed[1])

    @property
    def schedules(self) -> dict[str, Schedule]:
        """Every float setting as a schedule, for the compiled loop, which evaluates them itself."""
        values = {name: getattr(self._agent, name) for name in self._float_names}
        return {name: x if isinstance(x, Schedule) else Schedule([(0, x)]) for name, x in values.items()}

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        agent = self.agent
        return {f"setting/{name}": getattr(agent, name) for name in self._changing}

    def _why_impossible(self, changed: Agent, name: str) -> str | None:
        """The reason why compiled code cannot follow the value or schedule that `changed` has for a setting, if any."""
        value, compiled = getattr(changed, name), self.floats.compiled
        if not is_float_setting(type(changed).model_fields[name].annotation):
            return f"only float settings can. Those are {', '.join(self._float_names)}"
        if value is None or getattr(self._first, name) is None:
            return "switching it on or off would change the compiled code. Start the run with a value for it"
        steps = [step for step, _ in value] if isinstance(value, Schedule) else [0]
        structure = structure_of(self._first, compiled)
        if any(structure_of(agent_at(changed, step), compiled) != structure for step in steps):
            return "it decides the agent's outputs, its passes or the sizes of its replay"
        return self.floats.why_untraceable(name)


def _refuse_any(names: Iterable[str], reason_against: Callable[[str], str | None]) -> None:
    for name in names:
        if reason := reason_against(name):
            raise OribiError(f"{name} cannot change during a run, because {reason}.")


def check_same_changes(checksums: np.ndarray) -> None:
    """Raises unless every host's `Scheduler.checksum` is the same."""
    if len(set(checksums)) > 1:
        raise RunFailed("The hosts' settings differ. Call trainer.set on every host, with the same values.")


class FloatRoles:
    """What the code of an agent without schedules does with each of its float settings, in one kind of loop.

    An answer may cost a trace of the agent, so none is worked out until a setting is scheduled, set or varied.
    """

    def __init__(self, agent: Agent, model: BuiltModel, compiled: bool) -> None:
        self.compiled = compiled  # whether the run is in the compiled loop
        self._agent, self._model = agent, model
        self._can_be_traced = dict.fromkeys(float_names(agent) if is_built_in(agent) else (), True)

    def why_no_effect(self, name: str) -> str | None:
        """The reason why a change of that setting would not take effect, if there is one."""
        unread = "nothing in this run reads it. Leave it out, or switch on the part that uses it"
        return self._why_built_in(name) or (None if self.is_read(name) else unread)

    def why_untraceable(self, name: str) -> str | None:
        """The reason why compiled code cannot take that setting as an argument, if there is one."""
        if name not in self._can_be_traced:
            self._can_be_traced[name] = not self.is_read(name) or self._traces_with(name)
        kind = type(self._agent).__name__
        reason = f"{kind} needs it as a Python number, as in an `if`. Compute with jax.numpy instead"
        return None if self._can_be_traced[name] else reason

    def fixed_among(self, agents: Sequence[Agent]) -> set[str]:
        """The float settings in which those agents differ, and whose values a program builds in."""
        others = [agent for agent in agents if type(agent) is type(self._agent)]
        differing = [name for name in float_names(self._agent) if len({getattr(each, name) for each in others}) > 1]
        return set(filter(self._why_built_in, differing))

    def is_read(self, name: str) -> bool:
        """Whether acting, learning or replay reads that setting."""
        return name in self._read_in_training

    def is_unread(self, name: str) -> bool:
        """Whether it is a float setting that nothing in the run reads, not even at the start."""
        return name in float_names(self._agent) and not (self.is_read(name) or self._why_built_in(name))

    def _why_built_in(self, name: str) -> str | None:
        kind = type(self._agent).__name__
        if hook := self._read_at_the_start.get(name):
            return f"{kind}.{hook} reads it, which happens only at the start. Start a new run with that value"
        if not is_built_in(self._agent) and _derives_from(self._agent, name):
            return f"{kind} derives another value from it when it is made. Compute that in a property"
        return self.why_untraceable(name)

    @functools.cached_property
    def _read_at_the_start(self) -> dict[str, str]:
        """For each setting that is read before training, a method of the agent that reads it."""
        model = self._model
        hooks: dict[str, Callable[[Agent], object]] = {
            "outputs": lambda agent: agent.outputs(),
            "passes": lambda agent: agent.passes(),
            "network_needs": lambda agent: agent.network_needs(model.spaces, model.network),
            "own_parts": lambda agent: jax.eval_shape(OwnParts(agent.own_parts(model)).init, jax.random.key(0)),
            "initial_state": lambda agent: jax.eval_shape(functools.partial(agent.initial_state), model.param_shapes),
        }
        return {name: hook for hook, call in hooks.items() for name in _attributes_read(self._agent, call)}

    @functools.cached_property
    def _read_in_training(self) -> frozenset[str]:
        return _read_in_training(without_floats(self._agent), self._model)

    def _traces_with(self, name: str) -> bool:
        """Training has been traced with plain numbers by now, so any error comes from tracing that setting."""
        hparams = ZERO_HPARAMS._replace(settings=FloatSettings.of(self._agent, [name]))
        state = compile_initial_state(self._agent, self._model).shapes
        try:
            _trace_training(self._agent, self._model, state, hparams, self.compiled)
        except Exception:
            return False
        return True


@reusable
def _read_in_training(agent: Agent, model: BuiltModel) -> frozenset[str]:
    with blaming(agent):
        state = compile_initial_state(agent, model).shapes
    read = _attributes_read(agent, lambda agent: _trace_training(agent, model, state, ZERO_HPARAMS, compiled=True))
    # `dict(self)` and `model_dump` read all settings through `__dict__`. A cached property only looks for itself there.
    reads_all = "__dict__" in read and not cached_properties(type(agent))
    return frozenset(name for name in float_names(agent) if reads_all or name in read)


def _attributes_read(agent: Agent, call: Callable[[Agent], object]) -> set[str]:
    """The names of the agent's attributes that `call` reads."""
    agent, read = with_values(agent, {}), set[str]()  # A cached property of the copy must read its settings again.

    def note(kind: type[Settings], name: str, _: Any) -> None:
        if issubclass(kind, Agent):
            read.add(name)

    with blaming(agent), watching_reads(note):
        call(agent)
    return read


def _trace_training(
    agent: Agent, model: BuiltModel, state: LearnerState, hparams: Hyperparameters, compiled: bool
) -> None:
    """Traces every method that a run or its saved policy calls under `jax.jit`, on a small dummy batch."""
    rows, replay = model.EXAMPLE_ROWS, agent.replay()
    dummy = trace_act(compile_act(agent, model), model, rows, hparams)
    trajectory = trajectories.broadcast(dummy, agent.unroll_length + (replay.burn_in if replay else 0), rows)

    def train(state: LearnerState, batch: WholeBatch, hparams: Hyperparameters) -> None:
        learn(agent, model, state, batch, hparams, fresh=True, minibatches=1, chunking=Chunking())
        traced = traced_agent(agent, hparams)
        if replay:
            traced.first_priorities(make_batch(traced, trajectories.without_observations(batch.trajectory)))
        if compiled:  # The host loop calls this with Python numbers.
            traced.replay()

    jax.make_jaxpr(train, axis_env=[(AXIS, 1)])(state, WholeBatch(trajectory, np.ones(rows)), hparams)
    trace_evaluation(agent, model, hparams)


def _derives_from(agent: Agent, name: str) -> bool:
    """Whether a validator or `model_post_init` computes anything else from that setting."""
    kind = type(agent)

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

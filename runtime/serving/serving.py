"""An agent's own `act` in evaluation mode, as a compiled function."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from oribi.agents import Agent, Context
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.networks.distribution import EvaluationMode
from oribi.networks.needs import Q_OUTPUTS
from oribi.networks.prediction import in_evaluation_mode
from oribi.runtime.acting.act import choose_actions
from oribi.runtime.keys import make_key, wrap_key
from oribi.runtime.monitoring.progress import ZERO_CLOCK, Clock
from oribi.runtime.steering import traced_agent
from oribi.steps import Array, TimeStep
from oribi.trees import Tree

_KEYS_TO_TRY = 8192  # enough to notice an epsilon of 0.001


class Decision(NamedTuple):
    """An action for each of `N` episodes, and what lay behind it."""

    action: Array  # [N, A]
    outputs: Array  # [N, n]: the distribution's parameters, or the Q-values
    value: Array  # [N], on the scale that the agent learns it on
    unscaled_value: Array  # [N], as a sum of the rewards that the agent learns from


Decide = Callable[[Tree, Clock, TimeStep, Tree, Array, Array | None], tuple[Decision, Tree, Array]]


class Serving:
    """A network and the agent that acts on its predictions, with their compiled code."""

    def __init__(self, model: BuiltModel, agent: Agent) -> None:
        self.model, self.agent = model, agent
        self._compiled: dict[bool, Decide] = {}
        self._inputs_read: dict[bool, set[str]] = {}

    def decide(self, greedy: bool) -> Decide:
        """From parameters, a clock, steps `[N]`, memory, key data and noise, to a decision and the next memory and key.

        Noise is None, or standard normal numbers `[N, noise_size]` to sample with in place of the key.
        """
        if greedy not in self._compiled:
            self._compiled[greedy] = jax.jit(functools.partial(_decide, self.model, self.agent, greedy))
        return self._compiled[greedy]

    def check_greedy(self, params: Tree, clock: Clock) -> None:
        """Raises if the greedy action is random. An `act` may draw noise and scale it to zero, so keys are tried."""
        if self.action_reads("key", greedy=True):
            step, memory = self.model.spec.blank_step(1), self.model.blank_memory(1)
            keys = np.random.default_rng(0).integers(2**32, size=(_KEYS_TO_TRY, 2), dtype=np.uint32)
            actions = jax.vmap(lambda key: self.decide(True)(params, clock, step, memory, key, None)[0].action)(keys)
            if np.ptp(np.asarray(actions), axis=0).any():
                raise OribiError(
                    f"{type(self.agent).__name__}.act draws random numbers of its own, so it has no greedy action. "
                    "Have it draw none where context.greedy is true, or leave out greedy."
                )

    def action_reads(self, name: str, greedy: bool) -> bool:
        """Whether the action is computed from the "task" or the "key". Oribi's own agents need no tracing for that."""
        if type(self.agent).act.__module__.startswith("oribi."):
            return name == "key" and not greedy
        if greedy not in self._inputs_read:
            model, rows = self.model, self.model.EXAMPLE_ROWS

            def action(key: Array, task: Array, params: Tree) -> Array:
                step, memory = model.spec.blank_step(rows)._replace(task=task), model.blank_memory(rows)
                return _decide(model, self.agent, greedy, params, ZERO_CLOCK, step, memory, key, None)[0].action

            traced = jax.make_jaxpr(action)(make_key(0), np.zeros(rows, np.int32), model.param_shapes)
            _, is_used = dce_jaxpr(traced.jaxpr, [True])
            self._inputs_read[greedy] = {each for each, used in zip(("key", "task"), is_used[:2], strict=True) if used}
        return name in self._inputs_read[greedy]


def noise_size(model: BuiltModel) -> int:
    """The count of random numbers that one action takes. Epsilon-greedy takes one more than there are actions."""
    spec = model.spec
    return 1 + math.prod(spec.choices) if model.outputs in Q_OUTPUTS else sum(spec.choices) + spec.continuous_size


def evaluation_context(clock: Clock, key: jax.Array, rows: int, greedy: bool) -> Context:
    """The context of a saved policy. Every row counts as the run's last env, which explores least."""
    return Context(clock.steps, clock.progress, key, jnp.ones(rows), exploring=False, greedy=greedy)


def _decide(
    model: BuiltModel,
    agent: Agent,
    greedy: bool,
    params: Tree,
    clock: Clock,
    step: TimeStep,
    memory: Tree,
    key: Array,
    noise: Array | None,
) -> tuple[Decision, Tree, Array]:
    own_key, next_key = jax.random.split(wrap_key(key))
    agent, rows = traced_agent(agent, clock), len(step.reward)
    prediction, memory = model.step(params, step, memory)
    prediction = in_evaluation_mode(prediction, EvaluationMode(greedy), noise)
    context = evaluation_context(clock, own_key, rows, greedy)
    action, _ = choose_actions(agent, prediction, context, (rows, model.spaces.action_size))
    value = agent.learned_value(prediction, action)
    outputs = prediction.q_values if model.outputs in Q_OUTPUTS else prediction.outputs
    return Decision(action, outputs, value, agent.unscaled_value(value)), memory, jax.random.key_data(next_key)

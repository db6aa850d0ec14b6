"""An agent's own `act`, less its exploration, as a compiled function."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oribi.agents import Agent, Context
from oribi.networks import ActionDistribution, Prediction
from oribi.networks.built_model import BuiltModel
from oribi.networks.distribution import sample_from_noise, uniform_from_normal
from oribi.networks.needs import Q_OUTPUTS
from oribi.runtime.keys import make_key, wrap_key
from oribi.runtime.monitoring.progress import ZERO_CLOCK, Clock
from oribi.runtime.steering import traced_agent
from oribi.steps import Array, TimeStep
from oribi.trees import Tree

_EVALUATION_EPSILON = 0.001  # as in the R2D2 paper
_log = logging.getLogger("oribi")


class Decision(NamedTuple):
    """An action for each of `N` episodes, and what lay behind it."""

    action: Array  # [N, A]
    outputs: Array  # [N, n]: the distribution's parameters, or the Q-values
    value: Array  # [N], on the scale that the agent learns it on
    unscaled_value: Array  # [N], as a sum of the rewards that the agent learns from


Decide = Callable[[Tree, Clock, TimeStep, Tree, Array, Array | None], tuple[Decision, Tree, Array]]


class Serving:
    """It keeps the compiled code, which goes when it does."""

    def __init__(self, model: BuiltModel, agent: Agent) -> None:
        self.model, self.agent = model, agent
        self._compiled: dict[bool, Decide] = {}

    def decide(self, greedy: bool) -> Decide:
        """From parameters, a clock, steps `[N]`, memory, key data and noise, to a decision and the next memory and key.

        Noise is None, or standard normal numbers `[N, noise_size]` to sample with in place of the key.
        """
        if greedy not in self._compiled:
            if (
                greedy
                and not type(self.agent).__module__.startswith("oribi.")
                and has_own_noise(self.model, self.agent)
            ):
                _log.warning(
                    f"{type(self.agent).__name__}.act draws random numbers of its own, so greedy cannot remove them. "
                    "Have it draw none where context.greedy is true."
                )
            self._compiled[greedy] = jax.jit(functools.partial(_decide, self.model, self.agent, greedy))
        return self._compiled[greedy]


def noise_size(model: BuiltModel) -> int:
    """The random numbers that one action takes. With Q-values, they are a coin and a lot for each action."""
    spec = model.spec
    return 1 + math.prod(spec.choices) if model.outputs in Q_OUTPUTS else sum(spec.choices) + spec.continuous_size


def has_own_noise(model: BuiltModel, agent: Agent) -> bool:
    """Whether its greedy action still depends on the key."""
    return fingerprint(model, agent, greedy=True, seed=0) != fingerprint(model, agent, greedy=True, seed=1)


def fingerprint(model: BuiltModel, agent: Agent, *, greedy: bool, seed: int = 0) -> str:
    """The program that makes its decisions, without dead code. How it splits its key for sampling does not show."""

    def decision(prediction: Prediction, clock: Clock, key_for_sampling: jax.Array) -> Decision:
        calm = _CalmPrediction(**vars(prediction), key=wrap_key(key_for_sampling), noise=None, greedy=greedy)
        return _decision(model, agent, calm, clock, wrap_key(make_key(seed)))

    rows = model.EXAMPLE_ROWS
    prediction, _ = jax.eval_shape(
        model.step, model.param_shapes, model.spec.blank_step(rows), model.blank_memory(rows)
    )
    return jax.jit(decision).lower(prediction, ZERO_CLOCK, make_key(0)).as_text()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _CalmPrediction(Prediction):
    """Its ways to explore do not. With `key` or `noise`, it samples with that in place of the key that it is given."""

    key: jax.Array | None
    noise: jax.Array | None
    greedy: bool = dataclasses.field(metadata={"static": True})

    @property
    def policy(self) -> ActionDistribution:
        policy, plain = super().policy, super().policy

        def sample(key: jax.Array) -> jax.Array:
            if self.greedy:
                return plain.mode()
            return plain.sample(self._own_key_or(key)) if self.noise is None else sample_from_noise(plain, self.noise)

        def sample_and_log_prob(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return sample(key), plain.log_prob(sample(key))

        vars(policy).update(sample=sample, sample_and_log_prob=sample_and_log_prob)
        return policy

    def epsilon_greedy(self, key: jax.Array, epsilon: jax.Array | float, scores: jax.Array | None = None) -> jax.Array:
        if self.greedy:
            return self._best_or_any(jnp.ones(self.value.shape), jnp.ones(self._legal.shape), 0.0, scores)
        if self.noise is None:
            return super().epsilon_greedy(self._own_key_or(key), _EVALUATION_EPSILON, scores)
        uniform = uniform_from_normal(self.noise)
        return self._best_or_any(uniform[:, 0], uniform[:, 1:], _EVALUATION_EPSILON, scores)

    def _own_key_or(self, key: jax.Array) -> jax.Array:
        return key if self.key is None else self.key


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
    prediction, memory = model.step(params, step, memory)
    calm = _CalmPrediction(**vars(prediction), key=None, noise=noise, greedy=greedy)
    decision = _decision(model, traced_agent(agent, clock), calm, clock, own_key)
    return decision, memory, jax.random.key_data(next_key)


def _decision(model: BuiltModel, agent: Agent, prediction: _CalmPrediction, clock: Clock, key: jax.Array) -> Decision:
    rows = len(prediction.value)
    last_env = jnp.ones(rows)  # It is the one that explores least.
    context = Context(clock.steps, clock.progress, key, last_env, exploring=False, greedy=prediction.greedy)
    action, _ = agent.act(prediction, context)
    action = action.reshape(rows, -1).astype(jnp.float32)
    value = agent.learned_value(prediction, action)
    outputs = prediction.q_values if model.outputs in Q_OUTPUTS else prediction.outputs
    return Decision(action, outputs, value, agent.unscaled_value(value))

"""An agent's own `act` in evaluation mode, as a compiled function.

Which agent a saved policy acts with: one of Oribi's wherever that decides alike, so that it loads anywhere.

Playing with a trained model: the memory and the previous action of each episode, from one step to the next.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from oribi.agents import R2D2, SAC, Agent, Context, Impala
from oribi.envs.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.networks import Prediction
from oribi.networks.built_model import BuiltModel
from oribi.networks.distributions import EvaluationMode
from oribi.networks.model import Q_OUTPUTS, Outputs, in_evaluation_mode
from oribi.runtime.act import choose_actions
from oribi.runtime.component import make_key, wrap_key
from oribi.runtime.hyperparameters import traced_agent
from oribi.runtime.metrics import ZERO_HPARAMS, Hyperparameters
from oribi.types import Array, TimeStep, Tree

_KEYS_TO_TRY = 8192  # enough to notice an epsilon of 0.001


class Decision(NamedTuple):
    """An action for each of `N` episodes, and what lay behind it."""

    action: Array  # [N, A]
    outputs: Array  # [N, n]: the distribution's parameters, or the Q-values
    value: Array  # [N], on the scale that the agent learns it on
    unscaled_value: Array  # [N], as a sum of the rewards that the agent learns from


Decide = Callable[[Tree, Hyperparameters, TimeStep, Tree, Array, Array | None], tuple[Decision, Tree, Array]]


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

    def check_greedy(self, params: Tree, hparams: Hyperparameters) -> None:
        """Raises if the greedy action is random. An `act` may draw noise and scale it to zero, so keys are tried."""
        if self.action_reads("key", greedy=True):
            step, memory = self.model.spec.dummy_step(1), self.model.initial_memory(1)
            keys = np.random.default_rng(0).integers(2**32, size=(_KEYS_TO_TRY, 2), dtype=np.uint32)
            actions = jax.vmap(lambda key: self.decide(True)(params, hparams, step, memory, key, None)[0].action)(keys)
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
                step, memory = model.spec.dummy_step(rows)._replace(task=task), model.initial_memory(rows)
                return _decide(model, self.agent, greedy, params, ZERO_HPARAMS, step, memory, key, None)[0].action

            traced = jax.make_jaxpr(action)(make_key(0), np.zeros(rows, np.int32), model.param_shapes)
            _, is_used = dce_jaxpr(traced.jaxpr, [True])
            self._inputs_read[greedy] = {each for each, used in zip(("key", "task"), is_used[:2], strict=True) if used}
        return name in self._inputs_read[greedy]


def noise_size(model: BuiltModel) -> int:
    """The count of random numbers that one action takes. Epsilon-greedy takes one more than there are actions."""
    spec = model.spec
    return 1 + math.prod(spec.choices) if model.outputs in Q_OUTPUTS else sum(spec.choices) + spec.continuous_size


def evaluation_context(hparams: Hyperparameters, key: jax.Array, rows: int, greedy: bool) -> Context:
    """The context of a saved policy. Every row counts as the run's last env, which explores least."""
    return Context(hparams.steps, hparams.progress, key, jnp.ones(rows), exploring=False, greedy=greedy)


def _decide(
    model: BuiltModel,
    agent: Agent,
    greedy: bool,
    params: Tree,
    hparams: Hyperparameters,
    step: TimeStep,
    memory: Tree,
    key: Array,
    noise: Array | None,
) -> tuple[Decision, Tree, Array]:
    own_key, next_key = jax.random.split(wrap_key(key))
    agent, rows = traced_agent(agent, hparams), len(step.reward)
    prediction, memory = model.step(params, step, memory)
    prediction = in_evaluation_mode(prediction, EvaluationMode(greedy), noise)
    context = evaluation_context(hparams, own_key, rows, greedy)
    action, _ = choose_actions(agent, prediction, context, (rows, model.spaces.action_size))
    value = agent.learned_value(prediction, action)
    outputs = prediction.q_values if model.outputs in Q_OUTPUTS else prediction.outputs
    return Decision(action, outputs, value, agent.unscaled_value(value)), memory, jax.random.key_data(next_key)


class PlainAgent(Agent):
    """An agent that samples its policy, or takes the best Q-value. It never learns."""

    meaning: Outputs

    def outputs(self) -> Outputs:
        return self.meaning

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, dict[str, jax.Array]]:
        if self.meaning in Q_OUTPUTS:
            return prediction.epsilon_greedy(context.key, 0.0), {}
        return prediction.policy.sample(context.key), {}


# By the name that a run stores. A3C and PPO decide as the plain agent does.
STAND_INS: dict[str, type[Agent]] = {kind.__name__: kind for kind in (Impala, R2D2, SAC)}


def serving_agent(agent: Agent, model: BuiltModel) -> Agent:
    """The built-in agent that acts as this one does, or else the agent itself."""
    stand_in = _nearest_stand_in(agent, model)
    kind, parent = type(agent), Agent if isinstance(stand_in, PlainAgent) else type(stand_in)
    if kind.own_parts is not parent.own_parts and stand_in.own_parts(model):
        return agent  # The stand-in's parts would not fit the stored ones.
    if kind.learned_value is not parent.learned_value or kind.unscaled_value is not parent.unscaled_value:
        return agent
    samples_q_values = parent is Agent and model.outputs in Q_OUTPUTS  # `Agent.act` would take them for logits.
    inherits_act = kind.act is parent.act and not samples_q_values
    return stand_in if inherits_act or _return_the_same_draw(agent, stand_in, model) else agent


def _return_the_same_draw(agent: Agent, stand_in: Agent, model: BuiltModel) -> bool:
    """Whether both return the very array that `sample` or `epsilon_greedy` gave them, drawn from the same arrays."""
    rows, agreements = model.EXAMPLE_ROWS, []

    def trace(params: Tree) -> None:
        prediction, _ = model.step(params, model.spec.dummy_step(rows), model.initial_memory(rows))
        for greedy in (False, True):
            mode, context = EvaluationMode(greedy), evaluation_context(ZERO_HPARAMS, jax.random.key(0), rows, greedy)
            actions = [each.act(in_evaluation_mode(prediction, mode, None), context)[0] for each in (agent, stand_in)]
            sources = {id(action): list(map(id, arrays)) for action, arrays in mode.draws}
            agreements.append(sources.get(id(actions[0])) == sources[id(actions[1])])

    jax.eval_shape(trace, model.param_shapes)
    return all(agreements)


def _nearest_stand_in(agent: Agent, model: BuiltModel) -> Agent:
    for kind in STAND_INS.values():
        if isinstance(agent, kind):
            with contextlib.suppress(OribiError):  # A subclass may give a setting another type.
                stand_in = kind(**{name: getattr(agent, name) for name in kind.model_fields})
                if stand_in.outputs() == model.outputs:
                    return stand_in
    return PlainAgent(meaning=model.outputs)


class TrainedModel(NamedTuple):
    """What a policy is made of: a run at one moment."""

    serving: Serving
    params: Tree
    hparams: Hyperparameters
    reward_scale: float | None  # the factor on the rewards that the agent learns from, if it is known
    env: Any  # the `TrainingEnv`, from which an evaluation makes the same env
    longest_episode: int = 0  # in steps, among the recent episodes of training

    @property
    def model(self) -> BuiltModel:
        """The network."""
        return self.serving.model


class Episodes(NamedTuple):
    """What a player carries for `N` episodes."""

    beginning: np.ndarray  # [N]: those whose next step is their first
    previous_action: Array  # [N, A]
    memory: Tree  # [N, ...]


class Player:
    """Acts on encoded steps, in any number of episodes at once. After a reset of all, it has none."""

    def __init__(self, trained: TrainedModel, seed: int) -> None:
        self._trained, self._model = trained, trained.model
        self._decode = ActionDecoder(trained.model.spec)
        self.episodes: Episodes | None = None
        self.last: Decision | None = None
        self._may_be_greedy = False
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Starts sampling anew."""
        self._key = make_key(seed)

    def reset(self, where: Array | None = None) -> None:
        """Begins new episodes: all, or those `where` it is true."""
        if where is None:
            self.episodes = self.last = None
        elif self.episodes is not None:
            beginning = self.episodes.beginning
            if np.size(where) != len(beginning):
                rows = len(beginning)
                raise OribiError(f"reset needs one boolean for each of the {rows} rows, not {np.size(where)}.")
            self.episodes = self.episodes._replace(beginning=beginning | np.asarray(where, bool).reshape(-1))

    def go_on_from(self, rows: int, **state: Tree) -> None:
        """Replaces the memory or the previous action of so many episodes, which then count as under way."""
        known = self.episodes if self.episodes and len(self.episodes.beginning) == rows else self._new_episodes(rows)
        self.episodes = known._replace(beginning=np.zeros(rows, bool), **state)

    def act(self, step: TimeStep, greedy: bool, noise: Array | None = None) -> Tree:
        """Actions `[N, ...]` in the env's space. The step's own `first` and `previous_action` are ignored.

        `noise` is as in `Serving.decide`.
        """
        rows, network, trained = len(step.reward), self._model.network, self._trained
        if greedy and not self._may_be_greedy:
            trained.serving.check_greedy(trained.params, trained.hparams)
            self._may_be_greedy = True
        if self.episodes is not None and rows != len(self.episodes.beginning):
            if network.memory != "none" or network.previous_action:
                remembered = len(self.episodes.beginning)
                raise OribiError(f"The policy remembers {remembered} episode(s) but got {rows}. Call reset() first.")
            self.reset()
        beginning, previous_action, memory = self.episodes or self._new_episodes(rows)
        step = step._replace(first=beginning, previous_action=previous_action)
        decide = trained.serving.decide(greedy)
        self.last, memory, self._key = decide(trained.params, trained.hparams, step, memory, self._key, noise)
        self.episodes = Episodes(np.zeros(rows, bool), self.last.action, memory)
        return self._decode(np.asarray(self.last.action))

    def _new_episodes(self, rows: int) -> Episodes:
        no_action = np.zeros((rows, self._model.spaces.action_size), np.float32)
        return Episodes(np.ones(rows, bool), no_action, self._model.initial_memory(rows))

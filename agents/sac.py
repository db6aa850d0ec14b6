"""Soft actor-critic (Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications")."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from oribi.agents import losses
from oribi.agents.agent import Batch, Context, Loss, Replay
from oribi.agents.hindsight import Hindsight
from oribi.errors import OribiError
from oribi.networks.model import Model, Module, Needs, Network, Prediction, Spaces
from oribi.settings import Count, Fraction, Positive, PositiveCount
from oribi.types import Tree

_BATCHES_AT_ONCE = 16  # in each compiled call, since Python's work around a call takes as long as several small updates


class _SoftEvaluation(NamedTuple):
    """The policy's draws and the critics' outputs on a batch. The outputs are `[critics, T, B, ...]`."""

    prediction: Prediction
    temperature: jax.Array  # with no gradient
    log_probs: jax.Array  # [T + 1, B], of the action that is drawn at each step
    taken_outputs: jax.Array  # the critics', for the actions that were taken
    policy_outputs: jax.Array  # the critics', for the drawn actions, through which alone a gradient flows
    next_outputs: jax.Array  # the target critics', for the actions drawn at the next steps


class SoftActorCritic(Hindsight):
    """The base class of SAC and SimbaV2: a squashed policy, a learned temperature, target critics and replay."""

    target_rate: Fraction = 0.01
    """Tau: how far each update moves the target critics toward the critics."""
    initial_temperature: Positive = 0.2
    """The initial weight on entropy, alpha."""
    target_entropy: float = -1.0
    """The entropy per action dimension that the temperature is tuned to reach."""
    replay_capacity: PositiveCount = 1_000_000
    """Steps that replay holds."""
    replay_min_size: Count = 1_000
    """Steps in replay before learning starts. At most half of the capacity and of the run is waited for."""
    replay_ratio: Positive = 256.0
    """Trained steps for each new step."""
    demonstration_share: Fraction = 0.25
    """In a run with demonstrations, the share of each batch that is drawn from them."""

    def outputs(self) -> Literal["squashed_policy"]:
        return "squashed_policy"

    def network_needs(self, spaces: Spaces, network: Network) -> Needs:
        if spaces.choices or not spaces.is_bounded:
            found = "has discrete parts" if spaces.choices else "is unbounded"
            raise OribiError(
                f"{type(self).__name__} needs continuous actions with finite bounds, but this env's action {found}. "
                "Use IMPALA, A3C or PPO, which can act in this space."
            )
        # The critics read plain vectors as they are. Anything else takes a torso and a memory of their own.
        is_plain = spaces.is_vector and network.memory == "none"
        return Needs() if is_plain else Needs(settings={"separate_value": True})

    def replay(self) -> Replay:
        return Replay(
            capacity=self.replay_capacity,
            min_size=self.replay_min_size,
            ratio=self.replay_ratio,
            period=max(1, self.unroll_length // 2),
            batches_at_once=_BATCHES_AT_ONCE,
            demonstration_share=self.demonstration_share,
        )

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, dict[str, jax.Array]]:
        return prediction.policy.sample(context.key), {}

    def initial_state(self, params: Tree) -> Tree:
        return _critic_weights(params)

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        return state | optax.incremental_update(_critic_weights(params), _targets(state), self.target_rate)

    def _parts_with(self, critics: nn.Module, model: Model) -> dict[str, Any]:
        """The agent's own parts: the temperature, and `critics` from a state and an action to `[critics, ...]`."""
        example = model.example
        action = example.outputs[:, : model.spaces.action_size]
        module = Module(critics, critics_input(example), action)
        return {"critics": module, "log_temperature": math.log(self.initial_temperature)}

    def _evaluate(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> _SoftEvaluation:
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        if self.unroll_length == 1:  # Half of the steps then only bootstrap, and the backward pass can leave them out.
            prediction = dataclasses.replace(prediction, outputs=_outputs_of_one_transition(model, params, batch))
        target, _ = model.unroll(_with_targets(params, state), batch.steps, batch.memory)
        # One draw for each step serves both the policy's loss there and the targets of the steps before it.
        actions, log_probs = _sample_by_unroll(prediction, context)
        inputs = critics_input(prediction)[:-1]
        fixed_critics = model.parts(model.stop_gradient(params, "critics"))["critics"]
        return _SoftEvaluation(
            prediction,
            temperature=jax.lax.stop_gradient(jnp.exp(prediction.parts["log_temperature"])),
            log_probs=log_probs,
            taken_outputs=prediction.parts["critics"](inputs, batch.actions),
            policy_outputs=fixed_critics(jax.lax.stop_gradient(inputs), actions[:-1]),
            next_outputs=target.parts["critics"](critics_input(target)[1:], actions[1:]),
        )

    def _summarize(
        self,
        model: Model,
        soft: _SoftEvaluation,
        critic_loss: jax.Array,
        q_policy: jax.Array,
        q_taken: jax.Array,
        targets: jax.Array,
    ) -> Loss:
        """The critics' loss plus the policy's and the temperature's. Both kinds of Q-value are `[critics, T, B]`."""
        policy_loss = soft.temperature * soft.log_probs[:-1] - q_policy.min(0)
        entropy = jax.lax.stop_gradient(-soft.log_probs[:-1])
        excess = entropy - self.target_entropy * model.spaces.continuous_size
        temperature_loss = soft.prediction.parts["log_temperature"] * excess
        metrics = {"value_loss": critic_loss, "policy_loss": policy_loss, "entropy": entropy}
        metrics |= {"q_value": q_taken.mean(0), "temperature": soft.temperature}
        return Loss(critic_loss + policy_loss + temperature_loss, metrics, values=q_taken[0], targets=targets)


class SAC(SoftActorCritic):
    """Off-policy learning of continuous actions, with twin critics and a learned weight on entropy."""

    critic_dense: tuple[PositiveCount, ...] = (256, 256)
    """Widths of each critic's hidden layers."""
    layer_norm: bool = True
    """Normalise the critics' hidden layers, which keeps their values from running away."""
    n_step: PositiveCount = 3
    """Rewards in each target before it bootstraps."""

    def own_parts(self, model: Model) -> dict[str, Any]:
        return self._parts_with(_Critics(self.critic_dense, self.layer_norm), model)

    def learned_value(self, prediction: Prediction, action: jax.Array) -> jax.Array:
        return prediction.parts["critics"](critics_input(prediction), action).min(0)

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        soft = self._evaluate(model, params, state, batch, context)
        bootstraps = soft.next_outputs.min(0)
        options = {"valid": batch.valid, "n": self.n_step, "temperature": soft.temperature}
        targets = losses.soft_returns(bootstraps, soft.log_probs[1:], batch.rewards, batch.discounts, **options)
        critic_loss = 0.5 * ((soft.taken_outputs - targets[None]) ** 2).sum(0)
        return self._summarize(model, soft, critic_loss, soft.policy_outputs, soft.taken_outputs, targets)


class _Critics(nn.Module):
    """Twin Q-networks, from a state `[..., n]` and an action `[..., A]` to their values `[2, ...]`."""

    widths: tuple[int, ...]
    layer_norm: bool

    @nn.compact
    def __call__(self, state: jax.Array, action: jax.Array) -> jax.Array:
        rows = jnp.concatenate([state, action], axis=-1).reshape(-1, state.shape[-1] + action.shape[-1])
        # Without layer norm, Flax's larger first weights delay learning on HalfCheetah by about 15,000 steps.
        initializer = nn.initializers.lecun_normal() if self.layer_norm else nn.initializers.glorot_uniform()
        values = []
        for _ in range(2):
            x = rows
            for width in self.widths:
                x = nn.Dense(width, kernel_init=initializer)(x)
                x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
            values.append(nn.Dense(1, kernel_init=initializer)(x).reshape(state.shape[:-1]))
        return jnp.stack(values)


def _outputs_of_one_transition(model: Model, params: Tree, batch: Batch) -> jax.Array:
    """The policy's outputs `[2, B, n]` on both sides of a transition. Only those before it carry gradient."""
    before, memory = model.unroll(params, jax.tree.map(lambda x: x[:1], batch.steps), batch.memory)
    after, _ = model.unroll(params, jax.tree.map(lambda x: x[1:], batch.steps), memory)
    return jnp.concatenate([before.outputs, jax.lax.stop_gradient(after.outputs)])


def _sample_by_unroll(prediction: Prediction, context: Context) -> tuple[jax.Array, jax.Array]:
    """Actions and their log probabilities, from noise that does not depend on how the batch is split."""
    assert context.unroll_keys is not None

    def draw(outputs: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return dataclasses.replace(prediction, outputs=outputs).policy.sample_and_log_prob(key)

    return jax.vmap(draw, in_axes=(1, 0), out_axes=1)(prediction.outputs, context.unroll_keys)


def critics_input(prediction: Prediction) -> jax.Array:
    """The state that the critics read: the features of the value's own tower, or else the flat observation."""
    if prediction.separate_value:
        return prediction.value_features
    leaves = jax.tree.leaves(prediction.observation)
    return jnp.concatenate([leaf.reshape(*prediction.value.shape, -1) for leaf in leaves], axis=-1)


def _critic_weights(params: Tree) -> Tree:
    """The weights that a critic's value depends on, of which the agent's state is the target copy."""
    towers = {name: weights for name, weights in params["weights"].items() if name == "value"}
    return {"weights": towers, "parts": {"critics": params["parts"]["critics"]}}


def _targets(state: Tree) -> Tree:
    """The target critics' weights, without any entries that a subclass has added to the state."""
    return {group: state[group] for group in ("weights", "parts")}


def _with_targets(params: Tree, state: Tree) -> Tree:
    """The parameters with the target critics in place of the critics."""
    return params | {group: params[group] | slow for group, slow in _targets(state).items()}

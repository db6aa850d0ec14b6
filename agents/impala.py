"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for stale actors with V-trace.

With replay it is LASER (Schmitt et al. 2020, "Off-Policy Actor-Critic with Shared Experience Replay").
"""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
import pydantic

from oribi.agents import leaning, losses, popart
from oribi.agents.actor_critic import ActorCritic, ratios_and_kl
from oribi.agents.data import Batch, Context, Loss, Replay
from oribi.networks import Model, Prediction
from oribi.settings import DefaultAtMost, Positive, PositiveCount
from oribi.trees import Tree


class Impala(ActorCritic):
    """An actor-critic that corrects for stale actors with V-trace."""

    rho_bar: Positive = 1.0
    """Cap on the importance ratio of each error."""
    c_bar: Positive = 1.0
    """Cap on the importance ratios along the trace."""
    epochs: PositiveCount = 1
    """Passes over each batch. V-trace is computed anew for every update."""
    minibatches: Annotated[PositiveCount, DefaultAtMost("batch_size")] = 1
    """Updates in each pass. A minibatch holds whole unrolls."""
    clip: Positive | None = None
    """An action is pushed no further once its probability is this share above or below the actor's."""
    replay_fraction: Annotated[float, pydantic.Field(ge=0, lt=1)] | None = None
    """The share of each batch that comes from replay. Above 0, this is LASER."""
    replay_capacity: PositiveCount = 100_000
    """Steps that replay holds."""
    trust_region: Positive = 0.3
    """With replay, a step counts only while the policy's KL divergence from the one that V-trace implies is less."""
    popart: bool = False
    """Give each task a value of its own, on a scale of its own."""
    lean_steps: PositiveCount | None = None
    """After this many steps with no reward, favour each discrete action in turn for as long, until the first."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _none_for_zero(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Compiled code can ask whether a float setting is None, but not whether it is 0."""
        is_zero = str(settings.get("replay_fraction")) in ("0", "0.0")
        is_this_setting = cls.model_fields["replay_fraction"].default is None  # A subclass may have its own.
        return settings | {"replay_fraction": None} if is_zero and is_this_setting else settings

    def passes(self) -> tuple[int, int]:
        return self.epochs, self.minibatches

    def replay(self) -> Replay | None:
        if self.replay_fraction is None:
            return None
        sizes = {"capacity": self.replay_capacity, "min_size": 0, "period": self.unroll_length}
        return Replay(fraction=self.replay_fraction, **sizes)

    def own_parts(self, model: Model) -> dict[str, Any]:
        return popart.own_parts(model) if self.popart else {}

    def part_optimizers(self, context: Context) -> dict[str, optax.GradientTransformation]:
        return {"task_moments": optax.set_to_zero()} if self.popart else {}

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, dict[str, jax.Array]]:
        action, extras = super().act(prediction, context)
        return action, extras if self.replay_fraction is None else extras | {"outputs": prediction.outputs}

    def learned_value(self, prediction: Prediction, action: jax.Array) -> jax.Array:
        if not self.popart:
            return super().learned_value(prediction, action)
        values, deviations = popart.values_and_deviations(prediction)
        return values * deviations

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        policy = prediction[:-1].policy
        log_probs = policy.log_prob(batch.actions)
        ratios, kl = ratios_and_kl(log_probs, batch.extras["log_prob"])
        metrics = {"importance_ratio": ratios, "importance_ratio_deviation": jnp.abs(ratios - 1), "kl": kl}
        metrics["clip_fraction"] = ratios > 1.001 * self.rho_bar  # Rounding alone would put half of fresh data over 1.

        values, rewards, valid = prediction.value, batch.rewards, batch.valid
        if self.popart:  # V-trace is linear, so its targets and advantages come out on each task's scale too.
            values, deviations = popart.values_and_deviations(prediction)
            rewards = rewards / deviations[:-1]
        if "outputs" in batch.extras and self.replay_fraction is not None:
            metrics["trusted"] = self._is_trusted(prediction[:-1], batch.extras["outputs"])
            valid &= metrics["trusted"]  # Traces stop at such a step, and bootstrap from its value.

        terms = losses.impala_loss(
            log_probs,
            batch.extras["log_prob"],
            policy.entropy(),
            values,
            rewards,
            batch.discounts,
            valid=valid,
            lambda_=self.trace_decay,
            advantage_lambda=self.trace_decay,
            rho_bar=self.rho_bar,
            c_bar=self.c_bar,
            clip=self.clip,
            **self.loss_options(state),
        )
        if self.popart:
            targets = terms.targets * deviations[:-1]
            metrics |= popart.target_metrics(targets, prediction.task[:-1], model.spaces.num_tasks)
        if self.lean_steps and not model.spaces.continuous_size:
            terms = leaning.lean(terms, prediction[:-1], state, context.steps // self.lean_steps, self.value_weight)
            metrics |= leaning.reward_metrics(batch.rewards)
        return self.summarize(terms, values[:-1], **metrics)

    def initial_state(self, params: Tree) -> Tree:
        return super().initial_state(params) | (leaning.initial_state() if self.lean_steps else {})

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        moments = super().next_state(state, params, metrics, updates)
        return moments | (leaning.next_state(state, metrics) if self.lean_steps else {})

    def next_params(self, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        return popart.next_params(params, metrics) if self.popart else params

    def _is_trusted(self, prediction: Prediction, actors_outputs: jax.Array) -> jax.Array:
        policy, behaviour = prediction.policy, dataclasses.replace(prediction, outputs=actors_outputs).policy
        return policy.kl(policy.implied_by(behaviour, self.rho_bar)) < self.trust_region

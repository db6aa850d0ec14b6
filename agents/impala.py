"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for stale actors with V-trace.

`Impala._vtrace_loss` is the paper's loss. Each variant is a function around it, in `laser`, `popart` or `leaning`.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
import pydantic

from oribi.agents import laser, leaning, losses, popart
from oribi.agents.actor_critic import ActorCritic, PredictionLoss, ratios_and_kl
from oribi.agents.agent import Batch, Context, Loss, Replay, required_extra
from oribi.networks import Model, Prediction
from oribi.settings import DefaultAtMost, Positive, PositiveCount
from oribi.types import Tree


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

    @pydantic.field_validator("replay_fraction", mode="wrap")
    @classmethod
    def _none_for_zero(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Compiled code can ask whether a float setting is None, but not whether it is 0."""
        return None if value is None else validate(value) or None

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
        loss: PredictionLoss = functools.partial(self._vtrace_loss, state)
        if self.popart:
            loss = functools.partial(popart.normalized_loss, loss)
        if self.replay_fraction is not None:
            loss = functools.partial(laser.trusted_loss, loss, self.rho_bar, self.trust_region)
        if self.lean_steps and not model.spaces.continuous_size:
            turns_passed = context.steps // self.lean_steps
            loss = functools.partial(leaning.leaning_loss, loss, state, turns_passed, self.value_weight)
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        return loss(prediction, batch)

    def _vtrace_loss(self, state: Tree, prediction: Prediction, batch: Batch) -> Loss:
        policy = prediction[:-1].policy
        log_probs, actor_log_probs = policy.log_prob(batch.actions), required_extra(batch, "log_prob", "act")
        terms = losses.impala_loss(
            log_probs,
            actor_log_probs,
            policy.entropy(),
            prediction.value,
            batch.rewards,
            batch.discounts,
            valid=batch.valid,
            lambda_=self.trace_decay,
            advantage_lambda=self.trace_decay,
            rho_bar=self.rho_bar,
            c_bar=self.c_bar,
            clip=self.clip,
            **self.loss_options(state),
        )
        ratios, kl = ratios_and_kl(log_probs, actor_log_probs)
        clipped = jnp.abs(ratios - 1) > (jnp.inf if self.clip is None else self.clip)
        return self.summarize(
            terms,
            prediction.value[:-1],
            kl=kl,
            importance_ratio=ratios,
            importance_ratio_deviation=jnp.abs(ratios - 1),
            rho_clip_fraction=ratios > 1.001 * self.rho_bar,  # Rounding alone would put half of fresh data over 1.
            clip_fraction=clipped,
            clip_removed_fraction=clipped & (terms.policy == 0) & (terms.advantages != 0),
        )

    def initial_state(self, params: Tree) -> Tree:
        return super().initial_state(params) | (leaning.initial_state() if self.lean_steps else {})

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        averaged = super().next_state(state, params, metrics, updates)
        return averaged | (leaning.next_state(state, metrics) if self.lean_steps else {})

    def next_params(self, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        return popart.next_params(params, metrics) if self.popart else params

"""PPO (Schulman et al. 2017): several epochs over each batch, under a clipped objective."""

from typing import Annotated

import jax
import jax.numpy as jnp

from oribi.agents import losses
from oribi.agents.actor_critic import ActorCritic, ratios_and_kl
from oribi.agents.agent import Batch, Context, Loss, required_extra
from oribi.networks import Model
from oribi.settings import DefaultAtMost, Positive, PositiveCount
from oribi.types import Tree


class PPO(ActorCritic):
    """Proximal policy optimisation, with V-trace in place of GAE where the actors lag."""

    epochs: PositiveCount = 4
    """Epochs over each batch."""
    minibatches: Annotated[PositiveCount, DefaultAtMost("batch_size")] = 4
    """Updates in each epoch. A minibatch holds whole unrolls."""
    clip: Positive = 0.2
    """Epsilon of the clip: how far the probability ratio may move from 1 before the objective goes flat."""

    def passes(self) -> tuple[int, int]:
        return self.epochs, self.minibatches

    def prepare(self, model: Model, params: Tree, state: Tree, batch: Batch) -> dict[str, jax.Array]:
        # V-trace corrects for a stale actor, and is GAE for a fresh one. The clip is centred on the current policy.
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        log_probs = prediction[:-1].policy.log_prob(batch.actions)
        log_ratios = log_probs - required_extra(batch, "log_prob", "act")
        returns = losses.vtrace(
            prediction.value,
            batch.rewards,
            batch.discounts,
            log_ratios,
            valid=batch.valid,
            lambda_=self.trace_decay,
            advantage_lambda=self.trace_decay,
        )
        return {
            "old_log_prob": log_probs,
            "targets": returns.targets,
            "advantages": returns.advantages,
            "advantage_weights": jnp.minimum(1.0, jnp.exp(log_ratios)),  # as V-trace weighted the advantages
        }

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        prediction, _ = model.unroll(params, batch[:-1].steps, batch.memory)
        policy = prediction.policy
        log_probs = policy.log_prob(batch.actions)
        names = "old_log_prob", "targets", "advantages", "advantage_weights"
        old_log_probs, targets, advantages, weights = (required_extra(batch, name, "prepare") for name in names)
        terms = losses.ppo_loss(
            log_probs,
            old_log_probs,
            policy.entropy(),
            prediction.value,
            targets,
            advantages,
            valid=batch.valid,
            clip=self.clip,
            advantage_weights=weights,
            **self.loss_options(state),
        )
        ratios, _ = ratios_and_kl(log_probs, old_log_probs)
        _, kl = ratios_and_kl(log_probs, required_extra(batch, "log_prob", "act"))
        clipped = jnp.abs(ratios - 1) > self.clip
        return self.summarize(terms, prediction.value, importance_ratio=ratios, clip_fraction=clipped, kl=kl)

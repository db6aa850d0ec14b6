"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for stale actors with V-trace."""

import jax.numpy as jnp

from oribi.agents import losses
from oribi.agents.actor_critic import ActorCritic
from oribi.agents.data import Batch, Context, Loss
from oribi.networks import Model
from oribi.settings import Positive
from oribi.trees import Tree


class Impala(ActorCritic):
    """An actor-critic that corrects for stale actors with V-trace."""

    rho_bar: Positive = 1.0
    """Cap on the importance ratio of each error."""
    c_bar: Positive = 1.0
    """Cap on the importance ratios along the trace."""

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        policy = prediction[:-1].policy
        log_probs = policy.log_prob(batch.actions)
        terms = losses.impala_loss(
            log_probs,
            batch.extras["log_prob"],
            policy.entropy(),
            prediction.value,
            batch.rewards,
            batch.discounts,
            valid=batch.valid,
            lambda_=self.trace_decay,
            advantage_lambda=self.trace_decay,
            rho_bar=self.rho_bar,
            c_bar=self.c_bar,
            **self.loss_options(state),
        )
        ratios = jnp.exp(jnp.minimum(log_probs - batch.extras["log_prob"], 20.0))
        return self.summarize(
            terms, prediction.value[:-1], importance_ratio=ratios, importance_ratio_deviation=jnp.abs(ratios - 1)
        )

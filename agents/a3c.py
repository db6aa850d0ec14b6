"""A3C (Mnih et al. 2016): each worker's gradient is taken at its own stale parameters."""

from typing import ClassVar

from oribi.agents import losses
from oribi.agents.actor_critic import ActorCritic
from oribi.agents.agent import Batch, Context, Loss
from oribi.networks import Model
from oribi.types import Tree


class A3C(ActorCritic):
    """An asynchronous actor-critic. A worker is `batch_size` envs that acted with the same parameters."""

    stale_gradients: ClassVar[bool] = True

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        # `params` are the ones that acted, so the data is on-policy and needs no correction.
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        policy = prediction[:-1].policy
        terms = losses.a3c_loss(
            policy.log_prob(batch.actions),
            policy.entropy(),
            prediction.value,
            batch.rewards,
            batch.discounts,
            valid=batch.valid,
            lambda_=self.trace_decay,
            **self.loss_options(state),
        )
        return self.summarize(terms, prediction.value[:-1])

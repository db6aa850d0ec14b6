"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for stale actors with V-trace.

`replay_fraction` switches on LASER, `popart` PopArt, and `lean_steps` an exploration heuristic. See `variants.py`.
"""

from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp
import pydantic

from oribi.agents import losses
from oribi.agents.actor_critic import ratios_and_kl
from oribi.agents.agent import Batch, Context, Loss, required_extra
from oribi.agents.variants import WithVariants
from oribi.networks import Model
from oribi.settings import DefaultAtMost, Positive, PositiveCount
from oribi.types import Tree


class Impala(WithVariants):
    """An actor-critic that corrects for stale actors with V-trace."""

    rho_bar: Positive = 1.0
    """Cap on the importance ratio of each error."""
    c_bar: Positive = 1.0
    """Cap on the importance ratios along the trace."""
    epochs: PositiveCount = 1
    """Epochs over each batch. V-trace is computed anew for every update."""
    minibatches: Annotated[PositiveCount, DefaultAtMost("batch_size")] = 1
    """Updates in each epoch. A minibatch holds whole unrolls."""
    clip: Positive | None = None
    """A clip like PPO's: an action is pushed no further once its probability ratio to the actor is this far from 1."""
    replay_fraction: Annotated[float, pydantic.Field(ge=0, lt=1)] | None = None
    """The share of each batch that comes from replay. Above 0, this is LASER."""
    replay_capacity: PositiveCount = 100_000
    """Steps that replay holds."""
    trust_region: Positive = 0.3
    """With replay, a step is left out if the policy's KL divergence from the one that V-trace implies exceeds this."""
    popart: bool = False
    """PopArt: give each task a value of its own, on a scale of its own."""
    lean_steps: PositiveCount | None = None
    """Until the first reward, favour each discrete action in turn for this many steps, after waiting for as many."""

    def passes(self) -> tuple[int, int]:
        return self.epochs, self.minibatches

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        prediction, batch = self._before_loss(prediction, batch)  # Without a variant, both hooks change nothing.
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
        loss = self.summarize(
            terms,
            prediction.value[:-1],
            kl=kl,
            importance_ratio=ratios,
            importance_ratio_deviation=jnp.abs(ratios - 1),
            rho_clip_fraction=ratios > 1.001 * self.rho_bar,  # The margin allows for rounding in on-policy ratios.
            clip_fraction=clipped,
            clip_removed_fraction=clipped & (terms.policy == 0) & (terms.advantages != 0),
        )
        return self._after_loss(loss, model, prediction, state, batch, context)

    @pydantic.field_validator("replay_fraction", mode="wrap")
    @classmethod
    def _none_for_zero(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Turns 0 into None. Compiled code can ask whether a traced setting is None, but not whether it is 0."""
        return None if value is None else validate(value) or None

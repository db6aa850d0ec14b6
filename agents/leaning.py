"""Looking for a first reward, by leaning the policy toward each action in turn.

With nothing to learn from, a policy ends up uniform. Its actions then cancel out, and it never finds a reward that
takes holding one of them down. The policy itself leans, so the data stays its own, and learning starts from whichever
lean paid.
"""

import dataclasses

import jax
import jax.numpy as jnp

from oribi.agents.actor_critic import PredictionLoss, with_metrics
from oribi.agents.agent import REWARD_SQUARE, Batch, Loss
from oribi.networks import Prediction
from oribi.types import Tree

_FAVOURED_LOGIT = 3.0  # That action is then 20 times as likely as any other.


def initial_state() -> Tree:
    """Leaning's entry in the agent's state, which is above 0 once any reward has been seen."""
    return {"rewarded": jnp.zeros(())}


def next_state(state: Tree, metrics: dict[str, jax.Array]) -> Tree:
    """Leaning's entry in the agent's state after an update."""
    return {"rewarded": jnp.maximum(state["rewarded"], metrics[REWARD_SQUARE] > 0)}


def leaning_loss(
    inner: PredictionLoss,
    state: Tree,
    turns_passed: jax.Array,
    value_weight: float,
    prediction: Prediction,
    batch: Batch,
) -> Loss:
    """The inner loss, whose policy term gives way to a lean from the second turn until the first reward."""
    loss = inner(prediction, batch)
    leans = (turns_passed > 0) & (state["rewarded"] == 0)
    divergence = _divergence_from_favouring(prediction[:-1], turns_passed - 1)
    per_step = jnp.where(leans, divergence + value_weight * loss.metrics["value_loss"], loss.per_step)
    metrics = {"policy_loss": jnp.where(leans, divergence, loss.metrics["policy_loss"]), "rewarded": batch.rewards != 0}
    return with_metrics(dataclasses.replace(loss, per_step=per_step), metrics)


def _divergence_from_favouring(prediction: Prediction, turn: jax.Array) -> jax.Array:
    """`[T, B]`: the divergence of a discrete policy from the one that favours the action whose turn it is."""
    size = prediction.outputs.shape[-1]
    logits = _FAVOURED_LOGIT * jax.nn.one_hot(turn.astype(jnp.int32) % size, size)
    leaning = dataclasses.replace(prediction, outputs=jnp.broadcast_to(logits, prediction.outputs.shape))
    return leaning.policy.kl(prediction.policy)

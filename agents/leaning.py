"""Looking for a first reward, by leaning the policy toward each action in turn.

With nothing to learn from, a policy ends up uniform. Its actions then cancel out, and it never finds a reward that
takes holding one of them down. The policy itself leans, so the data stays its own, and learning starts from whichever
lean paid.
"""

import dataclasses

import jax
import jax.numpy as jnp

from oribi.agents.losses import ActorCriticLoss
from oribi.networks import Prediction
from oribi.trees import Tree

_FAVOURED_LOGIT = 3.0  # That action is then 20 times as likely as any other.


def initial_state() -> Tree:
    """Its part of the agent's state, which is above 0 once any reward has been seen."""
    return {"rewarded": jnp.zeros(())}


def reward_metrics(rewards: jax.Array) -> dict[str, jax.Array]:
    """The array from whose mean `next_state` learns of a reward."""
    return {"rewarded": rewards != 0}


def next_state(state: Tree, metrics: dict[str, jax.Array]) -> Tree:
    """Its part of the state after an update."""
    return {"rewarded": jnp.maximum(state["rewarded"], metrics.get("rewarded", 0))}


def lean(
    terms: ActorCriticLoss, prediction: Prediction, state: Tree, turns_passed: jax.Array, value_weight: float
) -> ActorCriticLoss:
    """The terms with the policy's loss replaced by a lean, from the second turn until the first reward."""
    total = _divergence_from_favouring(prediction, turns_passed - 1) + value_weight * terms.value
    return terms._replace(total=jnp.where((turns_passed > 0) & (state["rewarded"] == 0), total, terms.total))


def _divergence_from_favouring(prediction: Prediction, turn: jax.Array) -> jax.Array:
    """`[T, B]`: the divergence of a discrete policy from the one that favours the action whose turn it is."""
    size = prediction.outputs.shape[-1]
    logits = _FAVOURED_LOGIT * jax.nn.one_hot(turn.astype(jnp.int32) % size, size)
    leaning = dataclasses.replace(prediction, outputs=jnp.broadcast_to(logits, prediction.outputs.shape))
    return leaning.policy.kl(prediction.policy)

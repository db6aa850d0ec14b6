"""Looking for a first reward, by leaning the policy toward each action in turn.

With nothing to learn from, a policy ends up uniform. Its actions then cancel out, and it never finds a reward that
takes holding one of them down. The policy itself leans, so the data stays its own, and learning starts from whichever
lean paid.
"""

import dataclasses

import jax
import jax.numpy as jnp

from oribi.networks import Prediction

_FAVOURED_LOGIT = 3.0  # That action is then 20 times as likely as any other.


def leaning_loss(prediction: Prediction, turn: jax.Array) -> jax.Array:
    """`[T, B]`: the divergence of a discrete policy from the one that favours the action whose turn it is."""
    size = prediction.outputs.shape[-1]
    logits = _FAVOURED_LOGIT * jax.nn.one_hot(turn.astype(jnp.int32) % size, size)
    leaning = dataclasses.replace(prediction, outputs=jnp.broadcast_to(logits, prediction.outputs.shape))
    return leaning.policy.kl(prediction.policy)

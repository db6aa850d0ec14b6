"""A gated transformer over a window of steps (Parisotto et al. 2020, "Stabilizing Transformers")."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from oribi.networks.distribution import ILLEGAL
from oribi.networks.memory.sequence import Memory
from oribi.steps import Array
from oribi.trees import Tree

_HEADS = 4
# To single out one step of a window, its bias must reach about 5. With this gain that takes hundreds of updates
# rather than thousands.
_DISTANCE_GAIN = 20.0


class Attention(Memory):
    """Each step attends to itself and to the `window` steps before it, as far as they lie in its episode.

    The state holds each layer's inputs at those steps, and how many of them belong to the present episode.
    """

    size: int
    window: int
    layers: int

    def blank_state(self, rows: int, input_size: int) -> Tree:
        cached = jnp.zeros((rows, self.layers, self.window, self.size))
        return {"cached": cached, "count": jnp.zeros(rows, jnp.int32)}

    @nn.compact
    def unroll(self, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        times = np.arange(len(inputs))
        distance = times[:, None] - np.arange(-self.window, len(inputs))[None]  # [T, window + T]
        episode_start = jax.lax.cummax(jnp.where(first, times[:, None], -state["count"][None]), axis=0)
        reach = jnp.minimum(times[:, None] - episode_start, self.window)  # [T, B]: the earlier steps in sight
        visible = (distance[None] >= 0) & (distance[None] <= reach.T[..., None])  # [B, T, window + T]

        x, cached = nn.Dense(self.size)(inputs).swapaxes(0, 1), []
        for layer in range(self.layers):
            normalized = nn.LayerNorm()(x)
            seen = jnp.concatenate([state["cached"][:, layer], normalized], axis=1)
            cached.append(seen[:, -self.window :])
            x = _Gate()(x, nn.relu(_Heads(self.window)(normalized, seen, distance, visible)))
            hidden = nn.relu(nn.Dense(self.size)(nn.LayerNorm()(x)))
            x = _Gate()(x, nn.relu(nn.Dense(self.size)(hidden)))
        count = jnp.minimum(reach[-1] + 1, self.window)
        return x.swapaxes(0, 1), {"cached": jnp.stack(cached, axis=1), "count": count}


class _Heads(nn.Module):
    """Attention with a learned bias for each distance.

    The projections of keys and values are folded into those of queries and outputs. So the cache is never projected
    again as an actor steps, and holds nothing that those weights have since outdated.
    """

    window: int

    @nn.compact
    def __call__(self, x: jax.Array, seen: jax.Array, distance: np.ndarray, visible: Array) -> jax.Array:
        rows, length, size = x.shape
        queries = nn.Dense(_HEADS * size, use_bias=False)(x).reshape(rows, length * _HEADS, size)
        scores = (queries @ seen.swapaxes(1, 2)).reshape(rows, length, _HEADS, -1) / size
        bias = _DISTANCE_GAIN * self.param("distance_bias", nn.initializers.zeros, (_HEADS, self.window + 1))
        scores += bias[:, distance.clip(0, self.window)].swapaxes(0, 1)[None]
        weights = jax.nn.softmax(jnp.where(visible[:, :, None], scores, ILLEGAL))
        read = weights.reshape(rows, length * _HEADS, -1) @ seen
        return nn.Dense(size)(read.reshape(rows, length, -1))


class _Gate(nn.Module):
    """A GRU's update in place of a residual sum. Its bias makes an untrained layer pass its input on."""

    @nn.compact
    def __call__(self, x: jax.Array, change: jax.Array) -> jax.Array:
        size = x.shape[-1]
        reset, update = jnp.split(nn.Dense(2 * size)(jnp.concatenate([change, x], axis=-1)), 2, axis=-1)
        candidate = jnp.tanh(nn.Dense(size)(jnp.concatenate([change, nn.sigmoid(reset) * x], axis=-1)))
        update = nn.sigmoid(update - 2)
        return (1 - update) * x + update * candidate

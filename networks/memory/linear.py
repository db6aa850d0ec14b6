"""A linear recurrent unit (Orvieto et al. 2023), with resets inside its scan (Lu et al. 2023)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.networks.memory.sequence import Memory
from oribi.trees import Tree

_HALF_LIVES = (2.0, 200.0)  # in steps: the range over which untrained traces fade

# A complex number is a pair along the second-last axis, since ONNX has no complex arithmetic.
Affine = tuple[jax.Array, jax.Array]  # the map from h to factor * h + offset


class LinearRecurrence(Memory):
    """Layers of `size` complex traces that fade and turn at learned rates. The state holds their two parts."""

    size: int
    layers: int

    def blank_state(self, rows: int, input_size: int) -> Tree:
        return jnp.zeros((rows, self.layers, 2, self.size))

    @nn.compact
    def unroll(self, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        x, states = nn.Dense(self.size)(inputs), []
        for layer in range(self.layers):
            traces = _Traces()(nn.LayerNorm()(x), first, state[:, layer])
            states.append(traces[-1])
            read = nn.gelu(nn.Dense(self.size)(traces.reshape(*first.shape, -1)))
            x += nn.glu(nn.Dense(2 * self.size)(read))
        return x, jnp.stack(states, axis=1)


class _Traces(nn.Module):
    """From inputs `[T, B, size]` and traces `[B, 2, size]` to the traces `[T, B, 2, size]` after each step."""

    @nn.compact
    def __call__(self, x: jax.Array, first: jax.Array, before: jax.Array) -> jax.Array:
        size = x.shape[-1]
        fading = jnp.exp(self.param("log_fading", _initial_log_fading, (1, 1, size)))
        turning = self.param("turning", nn.initializers.uniform(jnp.pi), (1, 1, size))
        gain = jnp.sqrt(-jnp.expm1(-2 * fading))  # gives slow and fast traces the same variance
        offsets = gain[:, :, None] * nn.Dense(2 * size)(x).reshape(*first.shape, 2, size)
        factor = jnp.exp(-fading)[:, :, None] * jnp.stack([jnp.cos(turning), jnp.sin(turning)], axis=2)
        factors = jnp.where(first[..., None, None], 0, factor)
        factors, offsets = jax.lax.associative_scan(_one_after_the_other, (factors, offsets))
        return _times(factors, before[None]) + offsets


def _one_after_the_other(earlier: Affine, later: Affine) -> Affine:
    return _times(later[0], earlier[0]), _times(later[0], earlier[1]) + later[1]


def _times(x: jax.Array, y: jax.Array) -> jax.Array:
    (a, b), (c, d) = jnp.split(x, 2, axis=-2), jnp.split(y, 2, axis=-2)
    return jnp.concatenate([a * c - b * d, a * d + b * c], axis=-2)


def _initial_log_fading(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    shortest, longest = jnp.log(jnp.array(_HALF_LIVES))
    return jnp.log(jnp.log(2.0)) - jax.random.uniform(key, shape, minval=shortest, maxval=longest)

"""The built-in recurrent cells. A stored run may name them by this file's import path.

Each takes inputs that are already projected to `gates * size`, so that the projection runs once over all
`T * B` rows and only the recurrent product is scanned.
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp


class Lstm(nn.Module):
    """Long short-term memory (Hochreiter and Schmidhuber 1997). Its state is (cell, hidden), each `[N, size]`."""

    size: int
    gates: ClassVar[int] = 4

    @nn.compact
    def __call__(self, state: tuple[jax.Array, ...], projected: jax.Array) -> tuple[tuple[jax.Array, ...], jax.Array]:
        cell, hidden = state
        mixed = projected + nn.Dense(self.gates * self.size, use_bias=False)(hidden)
        input_gate, forget_gate, candidate, output_gate = jnp.split(mixed, self.gates, axis=-1)
        # The bias of 1 makes an untrained cell keep most of what it holds.
        cell = nn.sigmoid(forget_gate + 1) * cell + nn.sigmoid(input_gate) * jnp.tanh(candidate)
        hidden = nn.sigmoid(output_gate) * jnp.tanh(cell)
        return (cell, hidden), hidden

    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
        return (jnp.zeros((input_shape[0], self.size)),) * 2


class Gru(nn.Module):
    """A gated recurrent unit (Cho et al. 2014). Its state is `[N, size]`."""

    size: int
    gates: ClassVar[int] = 3

    @nn.compact
    def __call__(self, hidden: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        reset, update, candidate = jnp.split(projected, self.gates, axis=-1)
        recurrent = nn.Dense(self.gates * self.size)(hidden)
        recurrent_reset, recurrent_update, recurrent_candidate = jnp.split(recurrent, self.gates, axis=-1)
        candidate = jnp.tanh(candidate + nn.sigmoid(reset + recurrent_reset) * recurrent_candidate)
        update = nn.sigmoid(update + recurrent_update + 1)
        hidden = update * hidden + (1 - update) * candidate
        return hidden, hidden

    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros((input_shape[0], self.size))

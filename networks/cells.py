"""The built-in memory cells.

Each takes inputs that are already projected to `gates * size`, so that the projection runs once over all
`T * B` rows and only the recurrent product is scanned.
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp


class Lstm(nn.Module):
    size: int
    gates: ClassVar[int] = 4

    @nn.compact
    def __call__(self, state: tuple[jax.Array, ...], projected: jax.Array) -> tuple[tuple[jax.Array, ...], jax.Array]:
        cell, hidden = state
        mixed = projected + nn.Dense(self.gates * self.size, use_bias=False)(hidden)
        admit, forget, candidate, emit = jnp.split(mixed, self.gates, axis=-1)
        cell = nn.sigmoid(forget + 1) * cell + nn.sigmoid(admit) * jnp.tanh(candidate)  # It starts out remembering.
        hidden = nn.sigmoid(emit) * jnp.tanh(cell)
        return (cell, hidden), hidden

    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
        return (jnp.zeros((input_shape[0], self.size)),) * 2


class Gru(nn.Module):
    size: int
    gates: ClassVar[int] = 3

    @nn.compact
    def __call__(self, hidden: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        reset, keep, candidate = jnp.split(projected, self.gates, axis=-1)
        recurrent = jnp.split(nn.Dense(self.gates * self.size)(hidden), self.gates, axis=-1)
        candidate = jnp.tanh(candidate + nn.sigmoid(reset + recurrent[0]) * recurrent[2])
        keep = nn.sigmoid(keep + recurrent[1] + 1)
        hidden = keep * hidden + (1 - keep) * candidate
        return hidden, hidden

    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros((input_shape[0], self.size))

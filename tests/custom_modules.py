"""Flax modules as users write them, where a stored run can import them."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp

from oribi.networks import Memory


class Torso(nn.Module):
    widths: tuple = (8,)
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = self.activation(nn.Dense(width)(x))
        return x


class Head(nn.Module):
    outputs: int
    value_width: int = 1
    squeeze: bool = False

    @nn.compact
    def __call__(self, x):
        value = nn.Dense(self.value_width)(x)
        return nn.Dense(self.outputs)(x), value[:, 0] if self.squeeze else value


class CountingCell(nn.RNNCellBase):
    """Starts from a state that is not zero, and has no reset logic."""

    @nn.compact
    def __call__(self, state, x):
        trace = jnp.tanh(nn.Dense(3)(x) + state["trace"][0])
        return {"age": state["age"] + 1, "trace": (trace,)}, trace

    def initialize_carry(self, key, input_shape):
        return {"age": jnp.full(input_shape[:-1], 100), "trace": (jnp.ones((*input_shape[:-1], 3)),)}


class LastStep(Memory):
    """Shows the previous step beside this one, with one of several faults or none."""

    fault: str = ""

    def blank_state(self, rows, input_size):
        return jnp.zeros((rows, input_size))

    def unroll(self, inputs, first, state):
        earlier = jnp.concatenate([state[None], inputs[:-1]])
        earlier = earlier if self.fault == "no reset" else jnp.where(first[..., None], 0, earlier)
        state = {"no state": state, "shape": state[:, :1]}.get(self.fault, inputs[-1])
        return jnp.concatenate([inputs, earlier], axis=-1), state

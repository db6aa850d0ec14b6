"""Memory from a recurrent cell, scanned over time."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.networks.building.part import Part, describe_shapes
from oribi.networks.cells import Gru, Lstm
from oribi.networks.memory.interface import TowerMemory
from oribi.trees import Tree


class ScannedCell(TowerMemory):
    """Any Flax RNN cell. It needs no reset logic: each episode starts from its `initialize_carry`."""

    def __init__(self, cell: nn.Module) -> None:
        self._cell = Part("memory", cell)
        self.parts = (self._cell,)

    def init(self, keys: list[jax.Array], inputs: jax.Array) -> tuple[dict[str, Tree], Tree]:
        (key,) = keys
        state = self._initial_state(*inputs.shape)
        return self._cell.init(key, state, inputs), state

    def unroll(self, weights: Tree, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        initial = self._initial_state(*inputs.shape[1:])

        def step(state: Tree, now: tuple[jax.Array, jax.Array]) -> tuple[Tree, jax.Array]:
            x, restart = now
            state = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(restart, new, old), initial, state)
            return self._step(weights, state, x)

        state, outputs = jax.lax.scan(step, state, (inputs, first))
        return outputs, state

    def _initial_state(self, rows: int, input_size: int) -> Tree:
        """The same for every row, so that it does not depend on the size of the batch."""
        with self._cell.blaming("initialize_carry(key, input_shape)"):
            state = self._cell.module.initialize_carry(jax.random.key(0), (1, input_size))
        state = jax.tree.map(jnp.asarray, state)
        if any(leaf.shape[:1] != (1,) for leaf in jax.tree.leaves(state)):
            raise self._cell.refusal(
                f"made a state of {describe_shapes(state)} for inputs of (1, {input_size}). "
                "Start each array of the state with the batch axis, input_shape[0]."
            )
        # The cast turns a weak type, as from `jnp.full(shape, 0.0)`, into one that stays the same through the scan.
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, rows, axis=0).astype(leaf.dtype), state)

    def _step(self, weights: Tree, state: Tree, x: jax.Array) -> tuple[Tree, jax.Array]:
        result, rows = self._cell.apply(weights, state, x), len(x)
        is_pair = isinstance(result, tuple) and len(result) == 2
        new_state, output = result if is_pair else (None, jnp.zeros(()))
        if describe_shapes(new_state) != describe_shapes(state) or getattr(output, "shape", ())[:1] != (rows,):
            raise self._cell.refusal(
                f"returned {describe_shapes(result)}. "
                f"Return (state, output [{rows}, n]), the state {describe_shapes(state)}."
            )
        return jax.tree.map(lambda new, old: new.astype(old.dtype), new_state, state), output.reshape(rows, -1)


class ProjectedCell(TowerMemory):
    """A built-in cell. Its inputs are projected for all steps at once, so only the recurrent product is scanned."""

    def __init__(self, cell: Lstm | Gru) -> None:
        self._projection = Part("projection", nn.Dense(cell.gates * cell.size))
        self._scanned = ScannedCell(cell)
        self.parts = (self._projection, *self._scanned.parts)

    def init(self, keys: list[jax.Array], inputs: jax.Array) -> tuple[dict[str, Tree], Tree]:
        projection = self._projection.init(keys[0], inputs)
        cell, state = self._scanned.init(keys[1:], self._projection.apply(projection, inputs))
        return projection | cell, state

    def unroll(self, weights: Tree, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        projected = self._projection.apply(weights, inputs.reshape(first.size, -1))
        return self._scanned.unroll(weights, projected.reshape(*first.shape, -1), first, state)

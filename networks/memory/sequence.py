"""Memory as a Flax module over whole sequences: the public form of the seam."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.networks.building.part import Part, describe_shapes
from oribi.networks.memory.interface import TowerMemory
from oribi.trees import Tree


class Memory(nn.Module):
    """Subclass it to write a memory that sees a whole sequence at once, such as attention or a convolution over time.

    Unrolling one step at a time must give the same as unrolling them all at once. That is checked before training.
    """

    def blank_state(self, rows: int, input_size: int) -> Tree:
        """Zeros in the shape of the state: any nest of arrays `[rows, ...]`. They only ever precede a first step.

        Args:
            rows: `B`, the number of sequences.
            input_size: `n`, the width of the inputs.
        """
        raise NotImplementedError("a Memory needs a method blank_state(self, rows, input_size)")

    def unroll(self, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        """Runs over a sequence. It may be decorated with `nn.compact`.

        Args:
            inputs: `[T, B, n]`, the torso's features.
            first: `[T, B]`. Where it is true an episode begins, and nothing from before that step may show.
            state: `[B, ...]`, from before the first of these steps.

        Returns:
            Outputs `[T, B, m]`, and the state after the last step.
        """
        raise NotImplementedError("a Memory needs a method unroll(self, inputs, first, state)")


class SequenceMemory(TowerMemory):
    """A `Memory` in a tower."""

    def __init__(self, module: Memory) -> None:
        self._part = Part("memory", module, method="unroll")
        self.parts = (self._part,)

    def init(self, keys: list[jax.Array], inputs: jax.Array) -> tuple[dict[str, Tree], Tree]:
        (key,), rows = keys, len(inputs)
        with self._part.blaming("blank_state(rows, input_size)"):
            state = self._part.module.blank_state(*inputs.shape)
        state = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), state)
        if any(leaf.shape[:1] != (rows,) for leaf in jax.tree.leaves(state)):
            raise self._part.refusal(f"made a state of {describe_shapes(state)}. Start each array with rows, {rows}.")
        return self._part.init(key, inputs[None], jnp.ones((1, rows), bool), state), state

    def unroll(self, weights: Tree, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        result = self._part.apply(weights, inputs, jnp.asarray(first), state)
        outputs, new_state = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if getattr(outputs, "shape", ())[:2] != first.shape or describe_shapes(new_state) != describe_shapes(state):
            raise self._part.refusal(
                f"returned {describe_shapes(result)}. "
                f"Return (outputs {[*first.shape, 'm']}, state), the state {describe_shapes(state)}."
            )
        return jnp.asarray(outputs), jax.tree.map(lambda new, old: new.astype(old.dtype), new_state, state)

"""The seam between a tower and whatever carries information through time."""

import abc

import jax

from oribi.networks.building.part import Part
from oribi.trees import Tree


class TowerMemory(abc.ABC):
    """A function of whole sequences. Unrolling one step at a time must give the same as unrolling them all at once.

    Its state is any nest of arrays that begin with the batch axis.
    """

    parts: tuple[Part, ...] = ()  # its Flax modules, whose roles name their weights in checkpoints

    @abc.abstractmethod
    def init(self, keys: list[jax.Array], inputs: jax.Array) -> tuple[dict[str, Tree], Tree]:
        """New weights by role, from a key for each part, and a state for `inputs` of `[B, n]`."""

    @abc.abstractmethod
    def unroll(self, weights: Tree, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        """From `inputs` `[T, B, n]` and the state before them, to outputs `[T, B, m]` and the state after them.

        Where `first` `[T, B]` is true an episode begins, and nothing from before that step may show.
        """


class NoMemory(TowerMemory):
    """Passes its inputs on."""

    def init(self, keys: list[jax.Array], inputs: jax.Array) -> tuple[dict[str, Tree], Tree]:
        return {}, None

    def unroll(self, weights: Tree, inputs: jax.Array, first: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        return inputs, state

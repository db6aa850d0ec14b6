"""Units that have stopped learning, told from the gradient, so that it works for any module and costs no pass."""

import jax
import jax.numpy as jnp
import numpy as np

from oribi.trees import Tree

_SMALLEST_LAYER = 32  # Smaller ones are mostly outputs, of which some may rightly get no gradient.
_DORMANT = 1e-3  # of the layer's mean


def dormant_units(gradient: Tree) -> dict[str, jax.Array]:
    """The share of units whose bias gets next to no gradient, as a metric. There is none without such layers."""
    layers = [biases for biases in _telling_biases(gradient) if biases.size >= _SMALLEST_LAYER]
    if not layers:
        return {}
    # On one long vector, because a reduction for each leaf is slow to compile.
    sizes = np.array([biases.size for biases in layers])
    layer_of_unit = np.repeat(np.arange(len(layers)), sizes)
    magnitudes = jnp.abs(jnp.concatenate([biases.ravel() for biases in layers]))
    means = jax.ops.segment_sum(magnitudes, layer_of_unit, len(layers), indices_are_sorted=True) / sizes
    return {"dormant_units": (magnitudes <= _DORMANT * means[layer_of_unit]).mean()}


def _telling_biases(gradient: Tree) -> list[jax.Array]:
    """A norm passes a gradient to every unit before it, so its biases stand in for those of a layer of its size."""
    biases, scales = (
        {
            path[:-1]: leaf
            for path, leaf in jax.tree.leaves_with_path(gradient)
            if jax.tree_util.keystr(path[-1:], simple=True) == name
        }
        for name in ("bias", "scale")
    )
    normalized = {(layer[:-1], scale.shape) for layer, scale in scales.items() if layer in biases}
    return [leaf for layer, leaf in biases.items() if layer in scales or (layer[:-1], leaf.shape) not in normalized]

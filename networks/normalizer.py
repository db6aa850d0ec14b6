"""Running means and variances, and the normalisation of observations by them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from oribi.specs import Leaf, Spec
from oribi.types import Tree, leaves, map_tree

Moments = dict[str, jax.Array]  # count, mean and variance
_SumOverDevices = Callable[[jax.Array], jax.Array]
_MAX_DEVIATIONS = 10.0
_MIN_IMAGE_DEVIATION = 0.02  # as a share of the pixels' range, because the first frames of a game hardly differ


def initial_moments(shape: tuple[int, ...] = ()) -> Moments:
    """The moments before any value has been seen."""
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def update_moments(moments: Moments, values: jax.Array, included: jax.Array, total: _SumOverDevices) -> Moments:
    """The moments with the rows of `values` merged in where the mask `included` is true (Chan et al. 1979)."""
    values = values.astype(jnp.float32).reshape(included.size, *moments["mean"].shape)
    counted = included.astype(jnp.float32).reshape(-1, *(1,) * (values.ndim - 1))
    count = total(counted.sum())
    mean = total((counted * values).sum(0)) / jnp.maximum(count, 1)
    # Centring first keeps float32 accurate for values far from zero.
    variance = total((counted * (values - mean[None]) ** 2).sum(0)) / jnp.maximum(count, 1)
    share = count / jnp.maximum(moments["count"] + count, 1)
    shift = mean - moments["mean"]
    return {
        "count": moments["count"] + count,
        "mean": moments["mean"] + share * shift,
        "variance": (1 - share) * (moments["variance"] + share * shift**2) + share * variance,
    }


def standardize_vectors(moments: Moments, rows: jax.Array) -> jax.Array:
    """Divides vectors by their deviation, and removes only the part of the mean that exceeds it.

    Following the whole mean is unstable: a policy that balances around "zero" leans with the mean, which moves
    the mean further.
    """
    deviation = jnp.sqrt(moments["variance"] + 1e-8)
    offset = moments["mean"] - jnp.clip(moments["mean"], -deviation, deviation)
    return jnp.clip((rows - offset[None]) / deviation[None], -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


def _standardize_images(moments: Moments, rows: jax.Array, span: float) -> jax.Array:
    """Subtracts the mean image from images whose pixels have a range of `span`. Until one has been seen, all are 0.

    All pixels share one deviation. Their own would blow up those that seldom change.
    """
    least = _MIN_IMAGE_DEVIATION * span if math.isfinite(span) else 1e-4
    scale = jnp.where(moments["count"] > 0, jax.lax.rsqrt(moments["variance"].mean() + least**2), 0.0)
    scaled = (rows.astype(jnp.float32) - moments["mean"][None]) * scale
    return jnp.clip(scaled, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


class ObservationNormalizer:
    """Standardises an observation's float vectors, its images, or both. Moments are named by their leaf's number."""

    def __init__(self, spec: Spec, *, vectors: bool, images: bool) -> None:
        self._observation = spec.observation
        self._names = {
            leaf: str(number)
            for number, leaf in enumerate(leaves(spec.observation))
            if (vectors and leaf.role == "vector" and leaf.encoded_dtype == np.float32)
            or (images and leaf.role == "image")
        }
        self.active = bool(self._names)

    def initial_moments(self) -> dict[str, Moments]:
        """The statistics before any observation."""
        return {name: initial_moments(leaf.shape) for leaf, name in self._names.items()}

    def update(
        self, moments: Tree, observation: Tree, included: jax.Array, total: _SumOverDevices
    ) -> dict[str, Moments]:
        """The statistics with observations `[T, B, ...]` merged in where `included` `[T, B]` is true."""
        values = dict(zip(leaves(self._observation), leaves(observation), strict=True))
        updated = {}
        for leaf, name in self._names.items():
            times = slice(1 if leaf.role == "image" else None)  # Images are costly and alike: use one per unroll.
            updated[name] = update_moments(moments[name], values[leaf][times], included[times], total)
        return updated

    def standardize(self, moments: Tree, observation: Tree) -> Tree:
        """Observations `[N, ...]` as the torso gets them."""

        def standardize_leaf(leaf: Leaf, rows: jax.Array) -> jax.Array:
            if leaf not in self._names:
                return rows
            if leaf.role == "image":
                span = float(leaf.high.max()) - float(leaf.low.min())
                return _standardize_images(moments[self._names[leaf]], rows, span)
            return standardize_vectors(moments[self._names[leaf]], rows)

        return map_tree(standardize_leaf, self._observation, observation)

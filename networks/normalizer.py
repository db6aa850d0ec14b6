"""Running means and variances."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

Moments = dict[str, jax.Array]
_MOST_DEVIATIONS = 10.0
_LEAST_IMAGE_DEVIATION = 0.02  # of the pixels' range; the first frames of a game hardly differ


def initial_moments(shape: tuple[int, ...] = ()) -> Moments:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def update_moments(
    moments: Moments, values: jax.Array, included: jax.Array, total: Callable[[jax.Array], jax.Array]
) -> Moments:
    """Merges the `included` rows of `values`. `total` sums over devices."""
    values = values.astype(jnp.float32).reshape(included.size, *moments["mean"].shape)
    weights = included.astype(jnp.float32).reshape(-1, *(1,) * (values.ndim - 1))
    count = total(weights.sum())
    mean = total((weights * values).sum(0)) / jnp.maximum(count, 1)
    # Centring first keeps float32 accurate for values far from zero.
    variance = total((weights * (values - mean[None]) ** 2).sum(0)) / jnp.maximum(count, 1)
    share = count / jnp.maximum(moments["count"] + count, 1)
    shift = mean - moments["mean"]
    return {
        "count": moments["count"] + count,
        "mean": moments["mean"] + share * shift,
        "variance": (1 - share) * (moments["variance"] + share * shift**2) + share * variance,
    }


def standardize(moments: Moments, rows: jax.Array) -> jax.Array:
    """Divides by the deviation, and removes only the part of the mean that exceeds it.

    Following the whole mean is unstable: a policy that balances around "zero" leans with the mean, which moves
    the mean further.
    """
    deviation = jnp.sqrt(moments["variance"] + 1e-8)
    offset = moments["mean"] - jnp.clip(moments["mean"], -deviation, deviation)
    return jnp.clip((rows - offset[None]) / deviation[None], -_MOST_DEVIATIONS, _MOST_DEVIATIONS)


def standardize_images(moments: Moments, rows: jax.Array, span: float) -> jax.Array:
    """Removes the background. A deviation for each pixel would blow up those that seldom change."""
    least = _LEAST_IMAGE_DEVIATION * span if math.isfinite(span) else 1e-4
    scale = (moments["count"] > 0) * jax.lax.rsqrt(moments["variance"].mean() + least**2)
    scaled = (rows.astype(jnp.float32) - moments["mean"][None]) * scale
    # Fused with the transposition that follows, this would be worked out one pixel at a time.
    return jax.lax.optimization_barrier(jnp.clip(scaled, -_MOST_DEVIATIONS, _MOST_DEVIATIONS))

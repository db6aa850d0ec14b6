"""Running means and variances."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Moments = dict[str, jax.Array]
_MOST_DEVIATIONS = 10.0


def initial_moments(shape: tuple[int, ...] = ()) -> Moments:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def update_moments(
    moments: Moments, values: jax.Array, included: jax.Array, total: Callable[[jax.Array], jax.Array]
) -> Moments:
    """Merges the `included` rows of `values`. `total` sums over devices."""
    values = values.reshape(included.size, *moments["mean"].shape)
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

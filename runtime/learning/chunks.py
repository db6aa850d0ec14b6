"""Taking images through the network a few unrolls at a time, which on a CPU is faster than all at once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from oribi.runtime.trajectories import map_unrolls
from oribi.specs import Spec
from oribi.steps import Trajectory
from oribi.trees import Tree, leaves

CPU_CHUNK_PIXELS = 64 * 84 * 84  # what a CPU can take through a convolution's gradient without leaving its cache


def chunk_size(spec: Spec, trajectory: Trajectory, chunk_pixels: int | None) -> int:
    """The number of unrolls that divides the trajectory's and has nearest to so many pixels. None takes them all."""
    images = [leaf for leaf in leaves(spec.observation) if leaf.role == "image"]
    if not (images and chunk_pixels):
        return trajectory.num_unrolls
    pixels_per_step = sum(math.prod(sorted(leaf.shape)[-2:]) for leaf in images)  # by each one's two longest sides
    ideal = chunk_pixels / (len(trajectory.steps.first) * pixels_per_step)
    divisors = [n for n in range(1, trajectory.num_unrolls + 1) if trajectory.num_unrolls % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n / ideal)))


def chunk_starts(trajectory: Trajectory, size: int) -> jax.Array:
    """The index of each chunk's first unroll."""
    return jnp.arange(0, trajectory.num_unrolls, size)


def take_chunk(trajectory: Trajectory, start: jax.Array, size: int) -> Trajectory:
    """`size` unrolls from a `start` that may be traced."""
    return map_unrolls(lambda axis, x: jax.lax.dynamic_slice_in_dim(x, start, size, axis), trajectory)


def map_chunks(function: Callable[[Trajectory], Tree], trajectory: Trajectory, size: int) -> Tree:
    """Calls a function that returns arrays `[T, B, ...]` on one chunk after another, and joins the results."""
    results = jax.lax.map(lambda start: function(take_chunk(trajectory, start, size)), chunk_starts(trajectory, size))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], trajectory.num_unrolls, *x.shape[3:]), results)

"""Taking images through the network a few unrolls at a time: to stay in a CPU's cache, or in a GPU's memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oribi.networks.built_model import BuiltModel
from oribi.runtime.hardware.platform import Platform
from oribi.runtime.trajectories import map_unrolls
from oribi.steps import Trajectory
from oribi.trees import Tree, leaves

CPU_CHUNK_PIXELS = 64 * 84 * 84  # what a CPU can take through a convolution's gradient without leaving its cache
_MEMORY_FOR_ACTIVATIONS = 0.3  # of an accelerator's. Replay may take half.


class Chunking(NamedTuple):
    """The steps that a chunk should have. If that is a `limit` it gets no more, and else as near to it as it can."""

    steps: float = math.inf
    limit: bool = True

    def size(self, trajectory: Trajectory) -> int:
        """The unrolls in each chunk, which divide those of the trajectory."""
        ideal = self.steps / len(trajectory.steps.first)
        divisors = [n for n in range(1, trajectory.num_unrolls + 1) if trajectory.num_unrolls % n == 0]
        if self.limit:
            return max((n for n in divisors if n <= ideal), default=1)
        return min(divisors, key=lambda n: abs(math.log(n / ideal)))


def choose_chunking(platform: Platform, model: BuiltModel) -> Chunking:
    """Without images, a device takes its whole share at once."""
    images = [leaf for leaf in leaves(model.spec.observation) if leaf.role == "image"]
    if images and not platform.accelerated:
        pixels_per_step = sum(math.prod(sorted(leaf.shape)[-2:]) for leaf in images)  # by each one's two longest sides
        return Chunking(CPU_CHUNK_PIXELS / pixels_per_step, limit=False)
    if images and platform.device_memory:
        return Chunking(_MEMORY_FOR_ACTIVATIONS * platform.device_memory / _activation_bytes(model))
    return Chunking()


def _activation_bytes(model: BuiltModel) -> float:
    """What the gradient keeps of each step. It errs high, since XLA's fusions do without some of it."""
    rows = model.EXAMPLE_ROWS
    step, memory = model.spec.blank_step(rows), model.blank_memory(rows)

    def backward_pass(params: Tree) -> Tree:
        return jax.vjp(lambda params: model.step(params, step, memory)[0].outputs, params)[1]

    kept = jax.tree.leaves(jax.eval_shape(backward_pass, model.param_shapes))
    return max(1, sum(x.size * x.dtype.itemsize for x in kept if x.shape[:1] == (rows,))) / rows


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

"""Running a pure function on the learner's devices: `jax.pmap` over those of every host."""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oribi.runtime import trajectories
from oribi.runtime.hardware.placement import Placement
from oribi.runtime.learning.state import AXIS
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class LearnerDevices:
    """Without `jit`, the devices are imitated op by op on one, so that a debugger can follow."""

    def __init__(self, placement: Placement, jit: bool) -> None:
        self._all_hosts, self._jit = placement.all_learners, jit
        self._count = len(placement.learner)
        mesh = Mesh(np.array(placement.learner), (AXIS,))
        self._replicated, self._sharded = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(AXIS))

    def map(self, function: Callable[..., Any], in_axes: Any, out_axes: Any, donated: tuple[int, ...] = ()) -> Any:
        """The function on every device at once. Axes are as for `jax.pmap`: 0 for shares, and None for replicas."""
        axes = {"axis_name": AXIS, "in_axes": in_axes, "out_axes": out_axes}
        if not self._jit:
            return jax.disable_jit()(jax.vmap(function, **axes))
        mapped = jax.pmap(function, devices=self._all_hosts, donate_argnums=donated, **axes)
        weakref.finalize(mapped, _forget_compiled, function)
        return mapped

    def replicate(self, tree: Tree) -> Tree:
        """A copy on each of this host's devices."""
        return jax.device_put(tree, self._replicated)

    def replicated_shapes(self, shapes: Tree) -> Tree:
        """Stand-ins for what `replicate` returns. A trace made with them serves the real arrays too."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._replicated), shapes)

    def shard(self, trajectory: Trajectory, multiple: int = 1) -> Trajectory:
        """Pads until each device gets the same `multiple` of unrolls, and adds a leading axis of devices."""
        unit = self._count * multiple
        padded = trajectories.pad(trajectory, unit * math.ceil(trajectory.num_unrolls / unit))
        return trajectories.map_unrolls(self._split, padded)

    def _split(self, axis: int, x: Array) -> Array:
        shares = x.reshape(*x.shape[:axis], self._count, -1, *x.shape[axis + 1 :]).swapaxes(0, axis)
        return shares if isinstance(shares, np.ndarray) else jax.device_put(shares, self._sharded)


def _forget_compiled(function: Callable[..., Any]) -> None:
    """pmap's cache refers to its own keys, so it keeps every function's compiled code for ever.

    The only public remedy, `jax.clear_caches`, would drop the user's code too. A test fails if this one stops working.
    """
    with contextlib.suppress(AttributeError, KeyError):
        sys.modules["jax._src.pmap"]._cached_shard_map.evict_function(function)  # noqa: SLF001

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
from oribi.runtime.blocks import Blocks
from oribi.runtime.hardware.placement import Placement
from oribi.runtime.learning.state import AXIS
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class LearnerDevices:
    """Without `jit`, the devices are imitated op by op on one, so that a debugger can follow."""

    def __init__(self, placement: Placement, jit: bool) -> None:
        self._all_hosts, self._jit = placement.all_learners, jit
        self._local, self._accelerated = placement.learner, placement.platform.accelerated
        mesh = Mesh(np.array(placement.learner), (AXIS,))
        self._replicated, self.sharded = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(AXIS))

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
        share = share_size(trajectory.num_unrolls, len(self._local), multiple)
        return trajectories.map_unrolls(self._split, trajectories.pad(trajectory, share * len(self._local)))

    def send(self, shares: Tree, replicas: Tree = None) -> tuple[Tree, Tree]:
        """Starts copying each share straight to its device, and the replicas to all. A CPU reads them as they are."""
        if not self._accelerated:
            return shares, replicas
        return jax.device_put(shares, self.sharded), self.replicate(replicas)

    def _split(self, axis: int, x: Array) -> Array:
        if isinstance(x, Blocks):
            return self._deliver(x)
        return x.reshape(*x.shape[:axis], len(self._local), -1, *x.shape[axis + 1 :]).swapaxes(0, axis)

    def _deliver(self, blocks: Blocks) -> jax.Array:
        """Only blocks that lie on another device than the one that learns from them move."""
        each = len(blocks.arrays) // len(self._local)
        placed = jax.device_put(list(blocks.arrays), [device for device in self._local for _ in range(each)])
        shape = (len(self._local), *placed[0].shape[1:])
        columns = [jax.make_array_from_single_device_arrays(shape, self.sharded, placed[i::each]) for i in range(each)]
        return columns[0] if each == 1 else _join_columns(columns)


def share_size(num_unrolls: int, devices: int, multiple: int) -> int:
    """The unrolls that each device gets, padding included."""
    return multiple * math.ceil(num_unrolls / (devices * multiple))


@jax.jit
def _join_columns(columns: list[jax.Array]) -> jax.Array:
    return jax.numpy.concatenate(columns, axis=2)


def _forget_compiled(function: Callable[..., Any]) -> None:
    """pmap's cache refers to its own keys, so it keeps every function's compiled code for ever.

    The only public remedy, `jax.clear_caches`, would drop the user's code too. A test fails if this one stops working.
    """
    with contextlib.suppress(AttributeError, KeyError):
        sys.modules["jax._src.pmap"]._cached_shard_map.evict_function(function)  # noqa: SLF001

"""`Rounds.train` on the devices: for one run that is divided among them, or for many runs side by side."""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oribi.runtime.compiled.orders import Orders
from oribi.runtime.compiled.rounds import Log, Rounds, RunState
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.learning.state import AXIS
from oribi.steps import Array
from oribi.trees import Tree

_RUNS = "runs"
_WHOLE, _DIVIDED = PartitionSpec(_RUNS), PartitionSpec(_RUNS, AXIS)
_STATE: Tree = RunState(_WHOLE, _WHOLE, _DIVIDED, _DIVIDED)  # type: ignore[arg-type]
_LOG = Log(_WHOLE, _WHOLE, _DIVIDED, _DIVIDED, _DIVIDED)  # type: ignore[arg-type]

# Each device has one core, so a schedule that spreads its work over threads only costs time.
_ON_A_CPU = {"xla_cpu_enable_concurrency_optimized_scheduler": False}


class Program:
    """Its arguments and results have a leading axis of runs, padded to `size`."""

    def __init__(self, rounds: Rounds, layout: Layout, runs: int) -> None:
        devices = np.array(layout.placement.all_learners)
        self._mesh = Mesh(devices.reshape((1, -1) if runs == 1 else (-1, 1)), (_RUNS, AXIS))
        self.size = self._mesh.shape[_RUNS] * math.ceil(runs / self._mesh.shape[_RUNS])
        self._rounds, self._hosts, self._accelerated = rounds, layout.hosts, layout.placement.platform.accelerated
        specs: dict[str, Any] = {"in_specs": (_STATE, _WHOLE, PartitionSpec()), "out_specs": (_STATE, _LOG)}
        mapped = jax.shard_map(self._train_each, mesh=self._mesh, check_vma=False, **specs)
        # On several hosts a call may never finish, and the state before it must then be saved.
        donated = (0,) if layout.hosts.count == 1 else ()
        options = {} if self._accelerated else _ON_A_CPU
        # Left to itself, XLA would return empty arrays in another layout, and the second call would compile again.
        layouts = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), (_STATE, _LOG))
        self._train = jax.jit(mapped, donate_argnums=donated, out_shardings=layouts, compiler_options=options)

    def trace(self, state: RunState, orders: Orders) -> None:
        """From the shapes of one run's state on this host. The first call reuses the trace."""

        def on_devices(spec: PartitionSpec, part: Tree) -> Tree:
            def stand_in(x: Any) -> jax.ShapeDtypeStruct:
                shape = (len(x) * self._hosts.count, *x.shape[1:]) if spec == _DIVIDED else x.shape
                return jax.ShapeDtypeStruct((self.size, *shape), x.dtype, sharding=NamedSharding(self._mesh, spec))

            return jax.tree.map(stand_in, part)

        jax.eval_shape(self._train, RunState(*map(on_devices, _STATE, state)), self._stack([orders]), np.int32(0))

    def place(self, states: list[RunState]) -> RunState:
        """Puts this host's share of each run's state on the devices."""

        def on_devices(spec: PartitionSpec, part: Tree) -> Tree:
            sharding = NamedSharding(self._mesh, spec)
            return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), part)

        return RunState(*map(on_devices, _STATE, self._stack(states)))

    def train(self, state: RunState, orders: list[Orders], rounds: int) -> tuple[RunState, Log]:
        """Waits for the call, and returns this host's share of the log in NumPy arrays."""

        def call() -> tuple[RunState, Log]:
            after, log = self._train(state, self._stack(orders), np.int32(rounds))
            if self._accelerated:  # Rounds that did not run need not cross. Powers of two keep compilations few.
                log = log._replace(games=log.games[:, :, : 1 << max(rounds - 1, 0).bit_length()])
            return jax.block_until_ready((after, log))

        state, log = self._hosts.together(call)
        return state, self._fetch(log, _LOG)

    def fetch(self, state: RunState, part: str) -> Tree:
        """This host's share of the part of the state with that name, in NumPy arrays that are copies."""
        return jax.tree.map(np.array, self._fetch(getattr(state, part), getattr(_STATE, part)))

    def _fetch(self, tree: Tree, specs: Any) -> Tree:
        if self._hosts.count > 1:
            tree = multihost_utils.global_array_to_host_local_array(tree, self._mesh, specs)
        return jax.device_get(tree)

    def _stack(self, runs: list[Tree]) -> Tree:
        """Copies of the last fill any gap."""
        return jax.tree.map(lambda *arrays: np.stack(arrays), *runs, *runs[-1:] * (self.size - len(runs)))

    def _train_each(self, states: RunState, orders: Orders, rounds: Array) -> tuple[RunState, Log]:
        """A device's runs. A CPU is faster at one after another, and an accelerator at all at once."""

        def train(run: tuple[RunState, Orders]) -> tuple[RunState, Log]:
            return self._rounds.train(*run, rounds)

        if len(orders.steps_left) == 1:
            return jax.tree.map(lambda x: x[None], train(jax.tree.map(lambda x: x[0], (states, orders))))
        return jax.vmap(train)((states, orders)) if self._accelerated else jax.lax.map(train, (states, orders))

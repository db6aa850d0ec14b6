"""The learner: `jax.pmap` of one update over the learner devices of every host."""

import functools
import math
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oribi.agents import Agent
from oribi.errors import RunFailed
from oribi.networks.built_model import BuiltModel
from oribi.runtime import columns
from oribi.runtime.acting.act import make_key, wrap_key
from oribi.runtime.learning import update
from oribi.runtime.learning.update import State
from oribi.runtime.placement import Placement
from oribi.steps import Array, Trajectory
from oribi.trees import Tree, leaves

MOST_SKIPPED_IN_A_ROW = 20
_CACHED_PIXELS = 64 * 84 * 84  # what a CPU can take through a convolution's gradient without leaving its cache


class Learner:
    def __init__(self, agent: Agent, model: BuiltModel, placement: Placement, jit: bool = True) -> None:
        self._agent, self._model, self._placement = agent, model, placement
        self._devices = len(placement.learner)
        self._mesh = Mesh(np.array(placement.learner), (update.AXIS,))
        self._metric_names: list[str] = []
        self._in_flight: Array | None = None
        self._totals: dict[str, float] = defaultdict(float)
        self._skipped_in_a_row = 0
        self.updates = self.skipped_updates = 0

        def over_devices(function: Any, in_axes: Any, out_axes: Any, donated: tuple[int, ...] = ()) -> Any:
            axes = {"axis_name": update.AXIS, "in_axes": in_axes, "out_axes": out_axes}
            if jit:
                return jax.pmap(function, devices=placement.all_learners, donate_argnums=donated, **axes)
            return jax.disable_jit()(jax.vmap(function, **axes))

        # Only the optimiser's state is donated: actors and policies hold on to the parameters.
        self._update = over_devices(self._update_share, (None, None, None, None, 0, 0), (None, None, None, 0), (1,))
        self._prepare = over_devices(self._prepare_share, (None, 0), 0)
        self._prepares = type(agent).prepare is not Agent.prepare

    def initialize(self, seed: int, params: Tree | None = None) -> None:
        self.state, self.optimizer_state = self._replicate(jax.jit(self._initial)(params, make_key(seed, 0)))

    def state_shapes(self) -> Tree:
        return _by_name(*self._shapes)

    def export(self) -> Tree:
        """A copy of the whole state in host memory."""
        return jax.tree.map(lambda x: np.array(x.addressable_data(0)), _by_name(self.state, self.optimizer_state))

    def restore(self, stored: Tree) -> None:
        state = State(**{name: stored[name] for name in State._fields})
        self.state, self.optimizer_state = self._replicate((state, stored["optimizer"]))

    def check(self, batch: Trajectory, minibatch_width: int) -> None:
        """Traces learning on a batch of the real shape, so that any shape error comes before the first env step."""
        shapes = self._shapes
        if self._prepares:
            prepared = jax.eval_shape(self._prepare, shapes[0], self._shard(batch, move=False))
            extras = {
                name: np.zeros((x.shape[1], batch.num_unrolls, *x.shape[3:]), x.dtype) for name, x in prepared.items()
            }
            batch = batch._replace(extras=batch.extras | extras)
        minibatch = self._shard(columns.take(batch, slice(minibatch_width)), move=False)
        stale = shapes[0].params if self._agent.stale_gradients else None
        weights = np.ones(minibatch.steps.first.shape[::2], np.float32)
        jax.eval_shape(self._update, *shapes, stale, np.zeros(3, np.float32), minibatch, weights)

    def warm_up(self, blank: Trajectory, minibatch_width: int) -> None:
        """Compiles, by learning from a batch with no valid step, which changes nothing."""
        minibatch = columns.take(self.prepare(blank), slice(minibatch_width))
        stale = self.state.params if self._agent.stale_gradients else None
        updates = self.updates
        self.update(minibatch, np.zeros(2), acting_params=stale)
        jax.block_until_ready(self._in_flight)
        self.updates, self._in_flight = updates, None

    def prepare(self, batch: Trajectory) -> Trajectory:
        if not self._prepares:
            return batch
        shares = jax.device_get(self._prepare(self.state, self._shard(batch)))
        extras = {name: np.concatenate(x, axis=1)[:, : batch.num_unrolls] for name, x in shares.items()}
        return batch._replace(extras=batch.extras | extras)

    def update(
        self,
        batch: Trajectory,
        clock: np.ndarray,
        *,
        weights: np.ndarray | None = None,
        acting_params: Tree | None = None,
        observe: bool = True,
    ) -> jax.Array | None:
        """Starts an update and returns its priorities, `[devices, share]`, without waiting for it."""
        shares = self._shard(batch)
        padded = np.zeros(shares.steps.first.shape[::2], np.float32)
        padded.reshape(-1)[: batch.num_unrolls] = 1.0 if weights is None else weights
        self.state, self.optimizer_state, metrics, priorities = self._update(
            self.state, self.optimizer_state, acting_params, np.array([*clock, observe], np.float32), shares, padded
        )
        self.updates += 1
        self.settle()  # An unbounded queue of collectives deadlocks on CPU devices.
        self._in_flight = metrics
        return priorities

    @property
    def busy(self) -> bool:
        return self._in_flight is not None and not self._in_flight.is_ready()

    def settle(self) -> None:
        """Waits for the update in flight and tallies its metrics."""
        if self._in_flight is None:
            return
        metrics = dict(zip(self._metric_names, np.asarray(self._in_flight).tolist(), strict=True))
        self._in_flight, count = None, metrics.pop("_count")
        if metrics.pop("_finite"):
            self._skipped_in_a_row *= not count
            self._totals["_count"] += count
            for name, value in metrics.items():
                self._totals[name] += value * count
            return
        self.skipped_updates += 1
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise RunFailed(
                f"{MOST_SKIPPED_IN_A_ROW} updates in a row were not finite, and none of them was applied. "
                "Lower learning_rate, set normalize_rewards, or look for NaN in the network with jit=False."
            )

    def take_metrics(self) -> dict[str, float]:
        """Means over the transitions trained on since the last call."""
        totals, self._totals = self._totals, defaultdict(float)
        count = totals.pop("_count", 0)
        means = {name: total / count for name, total in totals.items()} if count else {}
        if "_target" in means and (variance := means["_target_square"] - means["_target"] ** 2) > 0:
            means["explained_variance"] = 1 - (means["_error_square"] - means["_error"] ** 2) / variance
        return {name: mean for name, mean in means.items() if not name.startswith("_")}

    @functools.cached_property
    def _shapes(self) -> Tree:
        """With the shardings that the state will have, so that the trace of `check` serves the real update too."""
        replicated = NamedSharding(self._mesh, PartitionSpec())
        shapes = jax.eval_shape(self._initial, self._model.param_shapes, make_key(0))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), shapes)

    def _initial(self, params: Tree | None, key_data: Array) -> Tree:
        init_key, key = jax.random.split(wrap_key(key_data))
        params = self._model.init(init_key) if params is None else params
        return update.initial_state(self._agent, params, jax.random.key_data(key))

    def _update_share(self, *arguments: Any) -> Tree:
        chunk = self._chunk_width(arguments[-2])
        state, optimizer_state, metrics, priorities = update.update(self._agent, self._model, chunk, *arguments)
        self._metric_names = list(metrics)
        return state, optimizer_state, jnp.stack(list(metrics.values()), dtype=jnp.float32), priorities

    def _prepare_share(self, state: State, share: Trajectory) -> Tree:
        return update.prepare(self._agent, self._model, self._chunk_width(share), state, share)

    def _chunk_width(self, share: Trajectory) -> int:
        images = [leaf for leaf in leaves(self._model.spec.observation) if leaf.role == "image"]
        if not (images and self._placement.on_cpu):
            return share.num_unrolls
        pixels = len(share.steps.first) * sum(math.prod(sorted(leaf.shape)[-2:]) for leaf in images)
        divisors = (n for n in range(1, share.num_unrolls + 1) if share.num_unrolls % n == 0)
        return min(divisors, key=lambda n: abs(math.log(n * pixels / _CACHED_PIXELS)))

    def _replicate(self, tree: Tree) -> Tree:
        return jax.device_put(tree, NamedSharding(self._mesh, PartitionSpec()))

    def _shard(self, batch: Trajectory, move: bool = True) -> Trajectory:
        """Pads the batch until it divides among the devices, and gives it a leading axis of devices."""
        batch = columns.pad(batch, self._devices * math.ceil(batch.num_unrolls / self._devices))
        return columns.map_columns(functools.partial(self._split, move), batch)

    def _split(self, move: bool, axis: int, x: Array) -> Array:
        shares = x.reshape(*x.shape[:axis], self._devices, -1, *x.shape[axis + 1 :]).swapaxes(0, axis)
        if isinstance(shares, np.ndarray) or not move:
            return shares
        return jax.device_put(shares, NamedSharding(self._mesh, PartitionSpec(update.AXIS)))


def _by_name(state: State, optimizer_state: Tree) -> Tree:
    return state._asdict() | {"optimizer": optimizer_state}

"""The whole of training as one pure function of a device's share of a run: `unroll` and `learn`, round after round."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.runtime import trajectories
from oribi.runtime.compiled.acting import Acting, Playing
from oribi.runtime.compiled.batching.lanes import invalid_where
from oribi.runtime.compiled.batching.source import Occasion, PureSource
from oribi.runtime.compiled.learning import Account, Learning, Updating
from oribi.runtime.compiled.orders import Orders
from oribi.runtime.learning.health import MOST_SKIPPED_IN_A_ROW
from oribi.runtime.learning.learn import WholeBatch
from oribi.runtime.learning.state import AXIS
from oribi.runtime.monitoring.env_monitor import INFO_SUMS, sum_info
from oribi.runtime.monitoring.progress import Clock
from oribi.steps import Array, Trajectory
from oribi.trees import Tree


class Version(NamedTuple):
    """The learner as it was at the start of a round."""

    params: Tree
    clock: Clock
    updates: Array


class RunState(NamedTuple):
    """The first two parts are the same on every device. The others are divided along their first axis."""

    learning: Learning
    older: tuple[Version, ...]  # one for each unroll of lag, the oldest first
    playing: Playing
    batching: Tree


class Log(NamedTuple):
    """What the host hears of one call. The first two parts are the same on every device."""

    accounts: Account  # [most rounds, ...]
    steps: Array  # [most rounds]: taken in this call, by the end of each round
    games: Array  # [N, most rounds, T, 2], as from `Acting.score`
    info_sums: Array  # [N, info_keys, INFO_SUMS], as from `sum_info`
    fault: Array  # [N, 2], as in `Playing`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounds:
    """`envs_in_the_run` has the number of the env in each row, over the devices of all hosts."""

    acting: Acting
    source: PureSource
    updating: Updating
    setting_names: tuple[str, ...]
    stale_gradients: bool
    blank_batch: Trajectory  # a device's share
    envs_in_the_run: np.ndarray
    most_rounds: int

    def train(self, state: RunState, orders: Orders, rounds: Array) -> tuple[RunState, Log]:
        """So many rounds, of which any after the run's end, a fault or divergence change no weights."""
        learner, playing = state.learning.state, state.playing
        blank = WholeBatch(self.blank_batch, jnp.ones(self.blank_batch.num_unrolls), self._stale(learner.params))
        account = self.updating.blank_account(learner, blank, orders.clock(jnp.int32(0), self.setting_names))
        entry = account, jnp.int32(0), jnp.zeros((self.source.unroll_length, len(playing.game), 2))

        def logged_round(index: Array, carry: Tree) -> Tree:
            state, taken, info_sums, entries = carry
            state, entry, info = self._round(state, account, orders, taken)
            entries = jax.tree.map(lambda column, x: column.at[index].set(x), entries, entry)
            return state, entry[1], info_sums + info, entries

        entries = jax.tree.map(lambda x: jnp.zeros((self.most_rounds, *x.shape), x.dtype), entry)
        start = state, jnp.int32(0), jnp.zeros((*playing.unroll.envs.info_sums.shape, INFO_SUMS)), entries
        state, _, info_sums, (accounts, steps, games) = jax.lax.fori_loop(0, rounds, logged_round, start)
        return state, Log(accounts, steps, jnp.moveaxis(games, 2, 0), info_sums, state.playing.fault)

    def _round(self, state: RunState, account: Account, orders: Orders, taken: Array) -> tuple[RunState, Tree, Array]:
        """One round. It also returns the round's entry in the log, and its sums of info. `account` is a blank one."""
        learning, clock = state.learning, orders.clock(taken, self.setting_names)
        acts_with, *older = *state.older, Version(learning.state.params, clock, learning.updates)
        playing, unroll, info = self.acting.collect(state.playing, acts_with.params, acts_with.clock)

        steps_left = jnp.where(learning.skipped_in_a_row < MOST_SKIPPED_IN_A_ROW, orders.steps_left - taken, 0)
        unroll, steps, steps_left = self._keep_steps(unroll, playing.fault[:, 0] > 0, steps_left)
        playing, ended = self.acting.score(playing, unroll)
        account = account._replace(lag=learning.updates - acts_with.updates)
        learning, active = self.updating.observe(learning, unroll), steps_left > 0

        def learn(carry: Tree, batch: WholeBatch) -> tuple[Tree, Array | None]:
            batch = batch._replace(acting_params=self._stale(acts_with.params))
            *carry, priorities = self.updating.learn(*carry, batch, clock, active)  # type: ignore[call-arg]
            return tuple(carry), priorities

        occasion = Occasion(clock, learning.state.rewards, active, active & (steps == steps_left), orders.min_size)
        batching, (learning, account) = self.source.feed(state.batching, unroll, occasion, learn, (learning, account))
        account = account._replace(skipped_in_a_row=learning.skipped_in_a_row)
        info_sums = sum_info(info, info, unroll.valid, unroll.steps.game_over[1:])
        return RunState(learning, tuple(older), playing, batching), (account, taken + steps, ended), info_sums

    def _keep_steps(self, unroll: Trajectory, faulty: Array, steps_left: Array) -> tuple[Trajectory, Array, Array]:
        """The run ends on its last step exactly, and at once after a fault. Returns the steps taken and allowed too."""
        everyones = jax.lax.all_gather(jnp.vstack([unroll.valid, faulty]), AXIS, axis=1, tiled=True)
        valid, steps_left = everyones[:-1], jnp.where(everyones[-1].any(), 0, steps_left)

        def beyond_the_end() -> Array:
            in_order = valid[:, self.envs_in_the_run.argsort()]
            too_late = in_order.cumsum().reshape(valid.shape)[:, self.envs_in_the_run] > steps_left
            return jax.lax.dynamic_slice_in_dim(too_late, jax.lax.axis_index(AXIS) * len(faulty), len(faulty), axis=1)

        cut = jax.lax.cond(valid.sum() > steps_left, beyond_the_end, lambda: jnp.zeros_like(unroll.valid))
        return invalid_where(jnp.pad(cut, ((1, 0), (0, 0))), unroll), jnp.minimum(valid.sum(), steps_left), steps_left

    def _stale(self, acting_params: Tree) -> Tree | None:
        return acting_params if self.stale_gradients else None


def blank_share(blank: Trajectory, source: PureSource, batch_size: int) -> Trajectory:
    """`Rounds.blank_batch`, from a blank transition and a device's share of the agent's batch."""
    return trajectories.stretch(blank, source.batch_length, batch_size * source.batches_at_once)

"""The seam between unrolls and batches inside compiled code. It is `BatchSource` as pure functions."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax

from oribi.runtime.learning.learn import WholeBatch
from oribi.runtime.monitoring.progress import Clock
from oribi.steps import Trajectory
from oribi.trees import Tree

Learn = Callable[[Tree, WholeBatch], tuple[Tree, jax.Array | None]]  # gives the next carry, and any priorities


class Occasion(NamedTuple):
    """What a source knows of the present round."""

    clock: Clock
    reward_moments: Tree
    active: jax.Array  # false once the run is over
    run_ends: jax.Array
    min_size: jax.Array  # steps that this host's replay needs before learning starts


class PureSource(abc.ABC):
    """It runs on one device's lanes. Each leaf of its state has a leading axis of lanes."""

    unroll_length: int  # these five are as in `BatchSource`
    batch_length: int
    batches_at_once = 1
    fresh: bool
    replay_bytes = 0

    @abc.abstractmethod
    def initial_state(self, entropy: tuple[int, ...]) -> Tree:
        """NumPy arrays for all of this host's lanes."""

    @abc.abstractmethod
    def feed(self, state: Tree, unroll: Trajectory, occasion: Occasion, learn: Learn, carry: Tree) -> tuple[Tree, Tree]:
        """Takes an unroll of every env in, and calls `learn` on each batch that is due. Returns state and carry."""

    def min_size(self, total_steps: int) -> float:
        """`Occasion.min_size` for a run of so many steps."""
        return 0

    def steps_held(self, rounds: int) -> int | None:
        """The size of this host's replay after so many rounds, if it has one."""
        return None

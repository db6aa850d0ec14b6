"""The sizes of one host's replay, known before anything is allocated."""

import math

import jax
import numpy as np

from oribi.agents.agent import Agent
from oribi.agents.data import Replay
from oribi.agents.replay.frame_store import ring_shape
from oribi.errors import OribiError
from oribi.specs import Leaf, Spec
from oribi.steps import Trajectory

_PRIORITY_BYTES = 8


class ReplaySizes:
    """`blank` is an unroll of one transition with the shapes that actors give, and `envs` counts this host's."""

    def __init__(self, replay: Replay, unroll_length: int, spec: Spec, blank: Trajectory, envs: int, hosts: int):
        _check(replay, unroll_length)
        self.replay, self.blank, self.num_envs, self._hosts = replay, blank, envs, hosts
        self.sequence_steps = replay.burn_in + unroll_length + 1
        self.sequence_periods = math.ceil(self.sequence_steps / replay.period)  # how many a sequence touches
        self.periods_per_env = replay.capacity // (hosts * envs * replay.period)
        self.steps_per_env = self.periods_per_env * replay.period
        # An older sequence must stay while the newest waits for its priority.
        fewest_steps = (self.sequence_periods + 1) * replay.period
        if self.steps_per_env < fewest_steps:
            raise OribiError(
                f"A replay of {replay.capacity:,} steps cannot hold a sequence for each of {hosts * envs} envs. "
                f"Raise its capacity to {fewest_steps * envs * hosts:,} or more, or lower num_envs."
            )
        # Stacks of frames go to a store of their own, and each step keeps its position there as its observation.
        self.stack: Leaf | None = None
        self.stored_steps = blank.steps
        if isinstance(spec.observation, Leaf) and spec.observation.frames > 1:
            self.stack = spec.observation
            self.frames_shape = ring_shape(self.stack, envs, self.steps_per_env, fewest_steps)
            self.stored_steps = blank.steps._replace(observation=np.zeros((1, 1), np.int64))

    @property
    def bytes(self) -> int:
        """What the buffer will allocate."""
        per_step = sum(x[0, 0].nbytes for x in jax.tree.leaves((self.stored_steps, self.blank.extras)))
        per_period = sum(x[0].nbytes for x in jax.tree.leaves(self.blank.memory)) + _PRIORITY_BYTES
        return self.num_envs * (per_step * self.steps_per_env + per_period * self.periods_per_env) + self.frames_bytes

    @property
    def frames_bytes(self) -> int:
        """The part of that which holds single frames."""
        return math.prod(self.frames_shape) * self.stack.encoded_dtype.itemsize if self.stack else 0

    def min_size(self, total_steps: int) -> float:
        """The steps that this host's replay needs before learning starts, in a run of so many."""
        return min(self.replay.min_size, self.replay.capacity / 2, total_steps / 2) / self._hosts


def batches_per_step(agent: Agent, batch_size: int) -> float:
    """Batches of so many sequences for each new step, for an agent whose replay has a `ratio`."""
    replay, (epochs, _) = agent.replay(), agent.passes()
    assert replay is not None and replay.ratio is not None
    return replay.ratio / (batch_size * agent.unroll_length * epochs)


def replayed_unrolls(agent: Agent, batch_size: int) -> int:
    """Those in a batch of so many, for an agent whose replay has a `fraction`. At least one unroll is fresh."""
    replay = agent.replay()
    assert replay is not None and replay.fraction is not None
    return min(round(float(replay.fraction) * batch_size), batch_size - 1)


def _check(replay: Replay, unroll_length: int) -> None:
    for name, least in {"capacity": 1, "period": 1, "burn_in": 0, "batches_at_once": 1}.items():
        value = getattr(replay, name)
        if not isinstance(value, int | np.integer) or value < least:
            raise OribiError(f"Replay({name}={value!r}) is not valid: it should be an int of {least} or more.")
    if (replay.ratio is None) == (replay.fraction is None):
        raise OribiError("Replay needs either a ratio, or the fraction of each batch that it fills, and not both.")
    if replay.fraction is not None and not 0 <= replay.fraction < 1:
        raise OribiError(f"Replay(fraction={replay.fraction!r}) is not valid: it should be from 0 to less than 1.")
    if replay.fraction is not None and (replay.burn_in, replay.period, replay.batches_at_once) != (0, unroll_length, 1):
        raise OribiError("Replay(fraction=...) needs period=unroll_length, no burn_in and one batch at once.")
    if replay.ratio is not None and not replay.ratio > 0:
        raise OribiError(f"Replay(ratio={replay.ratio!r}) is not valid: it should be greater than 0.")
    if replay.period > unroll_length:
        raise OribiError(
            f"A sequence every {replay.period} steps with unroll_length={unroll_length} would leave steps "
            "that are never trained on. Shorten the period."
        )

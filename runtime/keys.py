"""A run's random streams."""

import enum

import jax
import numpy as np

from oribi.steps import Array


class Stream(enum.IntEnum):
    """What a stream is for. Its number follows the run's seed, which keeps it apart from the others."""

    LEARNER = 0
    ENVS = 1
    ACTORS = 2
    REPLAY = 3
    EVALUATION = 4


def host_stream(seed: int, stream: Stream, rank: int, first_step: int) -> tuple[int, ...]:
    """Entropy for one host in one start of a run. A resumed run draws new numbers, and not its first ones again."""
    return seed, stream, rank, *divmod(first_step, 2**32)


def make_key(*entropy: int) -> np.ndarray:
    """The raw data of a JAX key. Unlike `jax.random.key`, making it compiles nothing."""
    return np.random.SeedSequence(entropy).generate_state(2)


def wrap_key(key_data: Array) -> jax.Array:
    """The key for such data, whatever generator JAX is set to by default."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")

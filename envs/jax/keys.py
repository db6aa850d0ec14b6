"""The random keys that JAX envs and the compiled loop draw from.

On a CPU, JAX computes each draw in a loop of its own, which costs more than a cheap env's step. These keys use the same
generator without the loop: Threefry-2x32, with the 13 rounds that pass BigCrush (Salmon et al. 2011). JAX's own Philox
has no loop either, but under jax 0.10 it does not compile for several CPU devices.

A step of 64 of gymnax's CartPoles in a scan takes 4 microseconds of CPU time with these keys, and 23 with JAX's default
ones (jax 0.10.2 on an AMD EPYC). The gain on an accelerator has not been measured.

Every number that a compiled run draws depends on this file, so a change here changes the results of every seed.
"""

import functools
import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from oribi.types import Array

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS, _PARITY = 13, np.uint32(0x1BD11BDA)
_DRAWING, _SPLITTING, _FOLDING = range(3)  # The counter's first word keeps these uses of a key apart.


def threefry(key: Array, first: Array, second: Array, rounds: int = _ROUNDS) -> tuple[Array, Array]:
    """The Threefry-2x32 cipher, which gives two random 32-bit words for each counter `(first, second)`."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    first, second = first + schedule[0], second + schedule[1]
    for done in range(1, rounds + 1):
        bits = _ROTATIONS[(done - 1) % len(_ROTATIONS)]
        first += second
        second = (second << bits | second >> 32 - bits) ^ first
        if done % 4 == 0:
            first, second = first + schedule[done // 4 % 3], second + schedule[(done // 4 + 1) % 3] + done // 4
    return first, second


@functools.partial(jax.jit, static_argnums=(1, 2))
def _words(key: Array, use: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    return threefry(key, np.uint32(use), jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape))


def _random_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    first, second = _words(key, _DRAWING, shape)
    return first.astype(jnp.uint64) << 32 | second if width == 64 else (first ^ second).astype(f"uint{width}")


_QUICK = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.array([0, seed], jnp.uint32),
    split=lambda key, shape: jnp.stack(_words(key, _SPLITTING, tuple(shape)), axis=-1),
    random_bits=_random_bits,
    fold_in=jax.jit(lambda key, number: jnp.stack(threefry(key, np.uint32(_FOLDING), jnp.uint32(number)))),
    name="oribi_threefry",
    tag="quick",
)


def quick_key(key_data: Array) -> jax.Array:
    """A typed key of this generator, from its raw data of two uint32 words."""
    return jax.random.wrap_key_data(key_data, impl=_QUICK)


def without_key_type(array: Array) -> Array:
    """A key as its raw data, which NumPy can hold. Any other array stays as it is."""
    return jax.random.key_data(array) if _is_key(array) else array


def with_key_type(array: Array, like: jax.ShapeDtypeStruct) -> Array:
    """The inverse of `without_key_type`."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if _is_key(like) else array


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)

"""The random keys of compiled loops."""

import jax

from oribi.steps import Array


def quick_key(key_data: Array) -> jax.Array:
    """A Philox key. On a CPU, JAX's usual generator is a loop of its own, which costs more than a cheap env's step."""
    return jax.random.wrap_key_data(key_data, impl="philox4x32")


def without_key_type(array: Array) -> Array:
    """A key as its raw data, which NumPy can hold. Any other array stays as it is."""
    return jax.random.key_data(array) if _is_key(array) else array


def with_key_type(array: Array, like: jax.ShapeDtypeStruct) -> Array:
    """The inverse of `without_key_type`."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if _is_key(like) else array


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)

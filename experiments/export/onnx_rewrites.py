"""JAX primitives that jax2onnx translates wrongly or poorly, each restated in others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn


def rewritten(jaxpr: Jaxpr) -> Jaxpr:
    """The same computation without them. Those inside a loop or a branch stay."""
    return jaxpr.replace(eqns=[_rewritten(equation) for equation in jaxpr.eqns])


def _rewritten(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name not in _REWRITES:
        return equation
    rewrite = functools.partial(_REWRITES[equation.primitive.name], **equation.params)
    (call,) = jax.make_jaxpr(jax.jit(rewrite))(*(variable.aval for variable in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    """Its own translation needs a batch of a fixed size."""
    quotient = jax.lax.div(x, y)
    return x - y * (quotient if jnp.issubdtype(x.dtype, jnp.integer) else jnp.trunc(quotient))


def _running_maximum(x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    """Its own translation takes no integers."""
    return jax.lax.associative_scan(jax.lax.max, x, reverse, axis)


def _pad(x: jax.Array, fill: jax.Array, padding_config: Sequence[tuple[int, int, int]]) -> jax.Array:
    """Its own translation needs a batch of a fixed size. Only padding at the edges is restated."""
    if any(before < 0 or after < 0 or between for before, after, between in padding_config):
        return jax.lax.pad(x, fill, padding_config)
    for axis, (before, after, _) in enumerate(padding_config):
        start, end = (jax.lax.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill) for size in (before, after))
        x = jnp.concatenate([part for part in (start, x, end) if part.shape[axis] != 0], axis)
    return x


def _max_pool(
    x: jax.Array,
    window_dimensions: tuple[int, ...],
    window_strides: tuple[int, ...],
    padding: tuple[tuple[int, int], ...],
    base_dilation: tuple[int, ...],
    window_dilation: tuple[int, ...],
) -> jax.Array:
    """Its own translation pools over every axis, and onnxruntime can pool over three at most."""
    edges = [(*ends, gap - 1) for ends, gap in zip(padding, base_dilation, strict=True)]
    x = _pad(x, jnp.array(-np.inf, x.dtype), edges)
    for axis, (size, stride, gap) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
        if (size, stride) != (1, 1):
            span = x.shape[axis] - (size - 1) * gap  # of the places where a window may begin
            shifted = [jax.lax.slice_in_dim(x, i * gap, i * gap + span, stride, axis) for i in range(size)]
            x = functools.reduce(jax.lax.max, shifted)
    return x


def _product(x: jax.Array, y: jax.Array, dimension_numbers: Any, **_: Any) -> jax.Array:
    """A dense layer over more than two axes would become an Einsum, which fewer runtimes have than MatMul."""
    if y.ndim != 2 or dimension_numbers != (((x.ndim - 1,), (0,)), ((), ())):
        return jax.lax.dot_general(x, y, dimension_numbers)
    return (x.reshape(-1, len(y)) @ y).reshape(*x.shape[:-1], y.shape[1])


_REWRITES: dict[str, Callable[..., jax.Array]] = {
    "rem": _remainder,
    "cummax": _running_maximum,
    "pad": _pad,
    "reduce_window_max": _max_pool,
    "dot_general": _product,
}

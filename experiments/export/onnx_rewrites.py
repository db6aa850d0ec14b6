"""JAX primitives that jax2onnx translates wrongly or poorly, each restated in others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var


def rewritten(jaxpr: Jaxpr) -> Jaxpr:
    """The same computation without them. Those inside a loop or a branch stay."""
    return jaxpr.replace(eqns=[new for equation in jaxpr.eqns for new in _rewritten(equation)])


def _rewritten(equation: JaxprEqn) -> list[JaxprEqn]:
    if equation.primitive.name not in _REWRITES:
        return [equation]

    def rewrite(*arguments: jax.Array) -> jax.Array:
        # The copy gives the result an equation of its own, even where it is one of the arguments.
        return jnp.copy(_REWRITES[equation.primitive.name](*arguments, **equation.params))

    with jax.disable_jit():  # Under jax 0.12, jax2onnx cannot translate a call of a jitted function.
        inner = jax.make_jaxpr(rewrite)(*(variable.aval for variable in equation.invars)).jaxpr
    outer = dict(zip([*inner.invars, *inner.outvars], [*equation.invars, *equation.outvars], strict=True))

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [outer.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    return [each.replace(invars=renamed(each.invars), outvars=renamed(each.outvars)) for each in inner.eqns]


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

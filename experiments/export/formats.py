"""The seam between a policy's program and a kind of file.

StableHLO, as `jax.export` stores it with the names of its inputs and outputs.

JAX primitives that jax2onnx translates wrongly or poorly, each restated in others.

ONNX, written by jax2onnx and run by onnxruntime.
"""

import abc
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from oribi.experiments.export.program import Arrays, Program
from oribi.experiments.terminal import require_extra
from oribi.process import default_variable


class FileFormat(abc.ABC):
    """Making one raises if a library that it needs is missing."""

    @abc.abstractmethod
    def write(self, program: Program) -> bytes:
        """The file's contents."""

    @abc.abstractmethod
    def load(self, contents: bytes) -> Callable[[Arrays], Arrays]:
        """Such a file as a function, run in the way that its users will run it."""


_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class StableHlo(FileFormat):
    """One file serves every platform."""

    def write(self, program: Program) -> bytes:
        return bytes(jax.export.export(jax.jit(program.run), platforms=_PLATFORMS)(program.inputs).serialize())

    def load(self, contents: bytes) -> Callable[[Arrays], Arrays]:
        return jax.jit(jax.export.deserialize(bytearray(contents)).call)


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


_OPSET = 21


class Onnx(FileFormat):
    """The weights lie inside the file."""

    def __init__(self) -> None:
        require_extra("onnx", "An .onnx file", "jax2onnx", "onnxruntime")

    def write(self, program: Program) -> bytes:
        with _quietly():
            import jax2onnx

            model = jax2onnx.to_onnx(
                functools.partial(jax.core.eval_jaxpr, rewritten(program.jaxpr), program.constants),
                list(program.inputs.values()),
                model_name="policy",
                opset=_OPSET,
                input_names=list(program.inputs),
                output_names=list(program.outputs),
                return_mode="ir",
            )
        return _tidied(model).SerializeToString()

    def load(self, contents: bytes) -> Callable[[Arrays], Arrays]:
        with _quietly():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1  # It would start one for each of the machine's cores, allowed or not.
            options.log_severity_level = 3  # errors alone
            session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def _tidied(model: Any) -> Any:
    """From onnx_ir's model to ONNX's own, without what runtimes would warn of."""
    import onnx_ir
    from onnx_ir.passes import common

    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():  # jax2onnx gets some of these shapes wrong, and runtimes can infer them.
                value.shape = value.type = None
    common.DeduplicateInitializersPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    return onnx_ir.to_proto(model)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Without telemetry. jax2onnx also logs to the root logger, which would give that a handler for good."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with default_variable("ORT_DISABLE_TELEMETRY", "1"):
            yield
    finally:
        logging.root.removeHandler(placeholder)

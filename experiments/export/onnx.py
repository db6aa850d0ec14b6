"""ONNX, written by jax2onnx and run by onnxruntime."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax

from oribi.experiments.export.file_format import FileFormat
from oribi.experiments.export.onnx_rewrites import rewritten
from oribi.experiments.export.ports import Arrays
from oribi.experiments.export.program import Program
from oribi.experiments.extras import require_extra
from oribi.process import default_variable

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

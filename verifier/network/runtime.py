"""Runs onnxruntime, which defines what a model computes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from verifier.arrays import Array
from verifier.errors import InputError


def open_session(model: bytes, optimise: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no narrower base class
        raise InputError(f"onnxruntime refuses it: {error}") from error


def run_session(session: Any, names: Sequence[str], feed: dict[str, Array]) -> list[Any]:
    try:
        return list(session.run(list(names), feed))
    except Exception as error:
        raise InputError(f"onnxruntime cannot run it: {error}") from error


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Array | None], model: onnx.ModelProto
) -> list[Array]:
    """Evaluate one node of `model` on constants. None is an omitted input."""
    renamed = onnx.NodeProto()
    renamed.CopyFrom(node)
    renamed.input[:] = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    renamed.output[:] = [f"out{i}" for i in range(len(node.output))]
    constants = [
        numpy_helper.from_array(v, f"in{i}") for i, v in enumerate(inputs) if v is not None
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in renamed.output]
    graph = helper.make_graph([renamed], "node", [], outputs, constants)
    node_model = helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4)
    )
    session = open_session(node_model.SerializeToString(), optimise=False)
    return run_session(session, renamed.output, {})


def get_opset(model: onnx.ModelProto) -> int:
    """Return the version of the default domain, or 0 if `model` does not import it."""
    return next((int(o.version) for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)


def find_newest_opset() -> int:
    """Return the newest opset that the installed onnxruntime runs."""
    constant = helper.make_node("Constant", [], ["out"], value_float=0.0)
    for version in range(onnx.defs.onnx_opset_version(), 0, -1):
        opsets = [helper.make_opsetid("", version)]
        with suppress(InputError):
            run_node(constant, [], onnx.ModelProto(opset_import=opsets))
            return version
    raise InputError("the installed onnxruntime runs no opset")

"""Operators that only rearrange values. onnxruntime applies them to the variables' indices."""

import math

import numpy as np
from onnx import TensorProto, helper

from verifier.arrays import Array, Ints
from verifier.network.float_types import ROUNDOFF
from verifier.network.onnx.rules.call import Call, Rule, SymbolicTensor, Value
from verifier.network.runtime import run_node
from verifier.numerics.rounding import HALF


def _run_on_indices(call: Call, data_count: int) -> list[Array]:
    """Run the node with variable indices as its first `data_count` inputs."""
    inputs: list[Array | None] = [
        call.get_variables(index).astype(np.float32) for index in range(data_count)
    ]
    for index in range(data_count, len(call.inputs)):
        inputs.append(call.get_constant(index) if call.has_input(index) else None)
    return run_node(call.node, inputs, call.model)


def _lower_rearrangement(call: Call) -> list[Value]:
    if call.node.op_type == "Expand":
        shape = np.broadcast_shapes(call.get_variables(0).shape, call.get_constant(1).tolist())
        call.builder.reserve(math.prod(shape), 0)
    elif call.node.op_type == "Tile":
        copy_count = math.prod(call.get_constant(1).tolist())
        call.builder.reserve(call.get_variables(0).size * copy_count, 0)
    data_count = len(call.inputs) if call.node.op_type == "Concat" else 1
    return [SymbolicTensor(result.astype(np.int64)) for result in _run_on_indices(call, data_count)]


def _lower_flatten(call: Call) -> Ints:
    x = call.get_variables(0)
    return x.reshape(math.prod(x.shape[: call.get_attribute("axis", 1)]), -1)


def _lower_pad(call: Call) -> Ints:
    x = call.get_variables(0)
    mode = call.get_attribute("mode", "constant")
    widths = np.zeros((x.ndim, 2), int)
    axes = call.get_constant(3, range(x.ndim))
    widths[axes] = call.get_constant(1, call.get_attribute("pads")).reshape(2, -1).T
    call.builder.reserve(math.prod((x.shape + widths.sum(axis=1)).tolist()), 0)
    crops = zip(x.shape, np.maximum(-widths, 0), strict=True)
    x = x[tuple(slice(start, size - end) for size, (start, end) in crops)]
    widths = np.maximum(widths, 0)
    if mode != "constant":
        return np.asarray(np.pad(x, widths, mode))
    padding = call.builder.add_constants(
        call.get_floats(2, call.get_attribute("value", 0.0)).ravel()
    )
    return np.pad(x, widths, constant_values=padding[0])


def _lower_cast(call: Call) -> Ints:
    x = call.get_variables(0)
    target = call.get_attribute("to")
    if call.is_decision(0) and target == TensorProto.BOOL:
        return x
    placeholders = (
        map(call.builder.output_placeholders.get, x.ravel().tolist())
        if call.builder.output_placeholders
        else [None]
    )
    labels = [placeholder.labels if placeholder else () for placeholder in placeholders]
    name = TensorProto.DataType.Name(target)
    if target not in ROUNDOFF and not (all(labels) and name.startswith(("INT", "UINT"))):
        raise ValueError(f"a cast of activations to {name} is not supported")
    label_values = np.array([label for group in set(labels) for label in group])
    is_text = call.builder.class_names and len(label_values)
    if (
        is_text
        or (label_values.astype(helper.tensor_dtype_to_np_dtype(target)) != label_values).any()
    ):
        raise ValueError(f"the class labels do not fit {name}")
    source = call.get_input_type(0)
    # A widening cast from float16 may get the value from before its rounding.
    may_round = call.roundoff == HALF or call.roundoff > ROUNDOFF.get(source, HALF)
    if source == target or not may_round or all(labels) or call.is_decision(0):
        return x
    result = call.builder.combine([x], [1])
    if call.reads_placeholders(0):  # the copy of a probability is a placeholder too
        for variable, copy in zip(x.ravel().tolist(), result.ravel().tolist(), strict=True):
            if placeholder := call.builder.output_placeholders.get(variable):
                call.builder.output_placeholders[copy] = placeholder
    return result


def _lower_dropout(call: Call) -> Ints:
    if call.get_constant(2, False):
        raise ValueError("it is in training mode; export the model for inference")
    return call.get_variables(0)


REARRANGING_OPERATORS = (
    "Concat",
    "DepthToSpace",
    "Expand",
    "Gather",
    "GatherElements",
    "GatherND",
    "Reshape",
    "Slice",
    "SpaceToDepth",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
)

RULES: dict[str, Rule] = {
    **dict.fromkeys(REARRANGING_OPERATORS, _lower_rearrangement),
    "Identity": lambda call: call.get_variables(0),
    "Dropout": _lower_dropout,
    "Flatten": _lower_flatten,
    "Pad": _lower_pad,
    "Cast": _lower_cast,
    "Shape": lambda call: [*_run_on_indices(call, 1)],
    "Size": lambda call: [*_run_on_indices(call, 1)],
}

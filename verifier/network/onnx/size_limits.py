"""Refuses a model that is too large from its shapes, before any large tensor is allocated.

The counts of variables and connections are lower bounds of those that lowering needs, except that
each node of a decomposed activation counts. The builder still enforces the exact limits.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper, shape_inference

from verifier.errors import InputError
from verifier.network.builder import MAX_VARIABLES, MAX_WEIGHTS
from verifier.network.nonlinear_operators import OPERATORS
from verifier.network.onnx.branches import FlatGraph, ScopedNode
from verifier.network.onnx.rules import elementary, normalisation, norms, self_gated
from verifier.network.onnx.static_shapes import Shape
from verifier.network.runtime import run_node

_ACTIVATIONS = {"Abs", "HardSigmoid", "LeakyRelu", "Neg", "Reciprocal"}
_ACTIVATIONS |= {*elementary.RULES, *self_gated.RULES}
_ACTIVATIONS |= {entry.name for entry in OPERATORS.values() if entry.runtime_error}
_ARITHMETIC = {"Add", "Div", "Mean", "Mul", "Sub", "Sum"}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These add at least one variable for each element of their output.
_LAYERS = _ACTIVATIONS | _ARITHMETIC | _PRODUCTS | {"AveragePool", "BatchNormalization", "PRelu"}
_LAYERS |= {"Pow", *norms.RULES, *normalisation.RULES, "Attention"}
# The inputs whose values, and not only shapes, determine the shape of the output.
_SHAPE_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), slice(None)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand"), slice(1, None)),
    **dict.fromkeys(("OneHot", "Pad", "Reshape", "Resize", "Slice", "Split"), slice(1, None)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), slice(1, None)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), slice(1, None)),
    **dict.fromkeys(norms.RULES, slice(1, None)),
    "MaxUnpool": slice(2, None),
    "MelWeightMatrix": slice(2),
}
_DATA_DEPENDENT = ("Compress", "NonZero", "Unique")  # only evaluation gives their shapes
_SHAPE_READERS = ("Shape", "Size")
_INFERENCE_ERRORS = (
    shape_inference.InferenceError,
    onnx.checker.ValidationError,
    defs.SchemaError,
    LookupError,
    NotImplementedError,
    OverflowError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True, slots=True)
class _Tensor:
    element_type: int
    shape: Shape
    is_constant: bool = True


def check_size(model: onnx.ModelProto) -> None:
    """Raise InputError if a needed tensor, or the network of every output, is past its limit."""
    graph = FlatGraph(model.graph)
    outputs = [info.name for info in model.graph.output]
    nodes = graph.select_needed_nodes(outputs)
    tensors = _ShapeInference(model, graph).infer_tensors(nodes)
    if _find_oversized_layer(nodes, tensors) is None:
        return
    # One output that fits can be verified, whatever the others need.
    causes = []
    for output in outputs:
        if (cause := _find_oversized_layer(_select_sources(nodes, {output}), tensors)) is None:
            return
        causes.append(cause)
    raise InputError(causes[0])


def _select_sources(nodes: Sequence[ScopedNode], names: set[str]) -> list[ScopedNode]:
    """Select the nodes whose values, and not only shapes, the tensors in `names` depend on."""
    names = set(names)
    selected = []
    for scoped_node in reversed(nodes):
        if not names.isdisjoint(scoped_node.node.output):
            selected.append(scoped_node)
            if scoped_node.node.op_type not in _SHAPE_READERS:
                names.update(filter(None, scoped_node.node.input))
    return selected[::-1]


def _describe_node(scoped_node: ScopedNode) -> str:
    return f"node '{scoped_node.label}' ({scoped_node.node.op_type})"


def _find_oversized_layer(nodes: Sequence[ScopedNode], tensors: dict[str, _Tensor]) -> str | None:
    """Return the error message for the first of `nodes` that is past a limit of the builder."""
    variable_count = 0
    for scoped_node in nodes:
        node = scoped_node.node
        result = tensors.get(node.output[0])
        if result is None or result.is_constant:
            continue
        element_count = math.prod(result.shape)
        if node.op_type in _LAYERS:
            variable_count += element_count
            if node.op_type in ("Gemm", "MatMul") and _has_variable_factors(node, tensors):
                variable_count += element_count * _get_fan_in(node, tensors)  # the products
        elif _is_interpolation(node, tensors):
            variable_count += element_count
        elif node.op_type == "MaxPool":  # two variables for each pairwise maximum
            variable_count += 2 * element_count * (_get_fan_in(node, tensors) - 1)
        if variable_count > MAX_VARIABLES:
            return (
                f"{_describe_node(scoped_node)}: with {variable_count:,} values or more, "
                f"the network is past the limit of {MAX_VARIABLES:,}"
            )
        if (weight_count := element_count * _get_fan_in(node, tensors)) > MAX_WEIGHTS:
            return (
                f"{_describe_node(scoped_node)}: with {weight_count:,} connections, "
                f"the layer is past the limit of {MAX_WEIGHTS:,}"
            )
    return None


def _has_variable_factors(node: onnx.NodeProto, tensors: dict[str, _Tensor]) -> bool:
    return not any(tensors[name].is_constant for name in node.input[:2])


def _is_interpolation(node: onnx.NodeProto, tensors: dict[str, _Tensor]) -> bool:
    if node.op_type not in ("Resize", "Upsample"):
        return False
    is_nearest = all(item.s == b"nearest" for item in node.attribute if item.name == "mode")
    return not is_nearest and tensors[node.input[0]].shape != tensors[node.output[0]].shape


def _get_fan_in(node: onnx.NodeProto, tensors: dict[str, _Tensor]) -> int:
    """Return a lower bound of the number of terms in one element of the output."""
    match node.op_type:
        case "Conv":
            return math.prod(tensors[node.input[1]].shape[1:])
        case "ConvTranspose":
            return math.prod(tensors[node.input[1]].shape[2:])
        case "MatMul":
            return tensors[node.input[0]].shape[-1]
        case "Gemm":  # (rows * inner) / rows, whether or not the first factor is transposed
            row_count = tensors[node.output[0]].shape[0]
            return math.prod(tensors[node.input[0]].shape) // max(row_count, 1)
        case "AveragePool" | "MaxPool":
            return math.prod(n for a in node.attribute if a.name == "kernel_shape" for n in a.ints)
    return 1


class _ShapeInference:
    """Infers shapes node by node, and evaluates only the constants that shapes depend on.

    ONNX's inference for an entire model would copy the weights, and misses most computed shapes.
    """

    def __init__(self, model: onnx.ModelProto, graph: FlatGraph) -> None:
        self._model = model
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._values = dict(graph.initializers)
        self._tensors = {
            name: _Tensor(tensor.data_type, tuple(tensor.dims))
            for name, tensor in graph.initializers.items()
        }
        for info in model.graph.input:
            if info.name not in self._tensors:
                declared = info.type.tensor_type
                shape = tuple(max(dim.dim_value, 1) for dim in declared.shape.dim)
                self._tensors[info.name] = _Tensor(declared.elem_type, shape, is_constant=False)

    def infer_tensors(self, nodes: Sequence[ScopedNode]) -> dict[str, _Tensor]:
        """Return the tensors whose shapes are known. Refuse those that are past the limit."""
        operands = {name for scoped_node in nodes for name in _get_shape_operands(scoped_node.node)}
        operands.update(p.node.output[0] for p in nodes if p.node.op_type in _DATA_DEPENDENT)
        evaluated = set(_select_sources(nodes, operands)) if operands else set()
        growth = 0  # by how many elements the computed constants exceed their inputs
        for scoped_node in nodes:
            node = scoped_node.node
            names = [name for name in node.input if name]
            if not all(name in self._tensors for name in names):
                continue
            inputs = [self._tensors[name] for name in names]
            is_constant = node.op_type in _SHAPE_READERS or all(t.is_constant for t in inputs)
            # Lowering reports an invalid node, so here its shape only stays unknown.
            with suppress(*_INFERENCE_ERRORS):
                self._infer_node(node, inputs, is_constant)
            shapes = [self._tensors[name].shape for name in node.output if name in self._tensors]
            element_count = sum(map(math.prod, shapes))
            if element_count > MAX_WEIGHTS:
                raise InputError(
                    f"{_describe_node(scoped_node)}: its output of shape {list(shapes[0])} "
                    f"is past the limit of {MAX_WEIGHTS:,} elements"
                )
            if not is_constant or node.op_type == "Constant":
                continue
            largest_input = max((math.prod(tensor.shape) for tensor in inputs), default=0)
            growth += max(element_count - largest_input, 0)
            if growth > MAX_WEIGHTS:
                raise InputError(
                    f"{_describe_node(scoped_node)}: with shape {list(shapes[0])}, the computed "
                    f"constants are past the limit of {MAX_WEIGHTS:,} elements"
                )
            if scoped_node in evaluated:
                with suppress(*_INFERENCE_ERRORS):
                    self._evaluate_node(node)
        return self._tensors

    def _infer_node(self, node: onnx.NodeProto, inputs: list[_Tensor], is_constant: bool) -> None:
        """The common nodes of dense networks bypass ONNX's inference, which is far slower."""
        operator = node.op_type
        output = node.output[0]
        if operator == "Constant":
            if node.attribute[0].name == "value":
                self._store_value(output, node.attribute[0].t)
            else:
                self._evaluate_node(node)
        elif operator in _ACTIVATIONS:
            self._tensors[output] = inputs[0]
        elif operator in _ARITHMETIC:
            shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
            self._tensors[output] = _Tensor(inputs[0].element_type, shape, is_constant)
        elif operator == "MatMul" and len(inputs[1].shape) == 2:
            if inputs[0].shape[-1] == inputs[1].shape[0]:
                shape = inputs[0].shape[:-1] + inputs[1].shape[1:]
                self._tensors[output] = _Tensor(inputs[0].element_type, shape, is_constant)
        elif operator == "If":  # flattened, with the inputs condition, then and otherwise
            if inputs[1].shape == inputs[2].shape:
                self._tensors[output] = _Tensor(
                    inputs[1].element_type, inputs[1].shape, is_constant
                )
        else:
            self._infer_from_schema(node, is_constant)

    def _infer_from_schema(self, node: onnx.NodeProto, is_constant: bool) -> None:
        domain = "" if node.domain == "ai.onnx" else node.domain
        schema = defs.get_schema(node.op_type, self._opsets[domain], domain)
        types = {name: _make_type(self._tensors[name]) for name in node.input if name}
        values = {n: self._values[n] for n in _get_shape_operands(node) if n in self._values}
        for name, inferred in shape_inference.infer_node_outputs(
            schema, node, types, values
        ).items():
            tensor_type = inferred.tensor_type
            dims = tensor_type.shape.dim
            if tensor_type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims):
                shape = tuple(max(dim.dim_value, 0) for dim in dims)
                self._tensors[name] = _Tensor(tensor_type.elem_type, shape, is_constant)

    def _evaluate_node(self, node: onnx.NodeProto) -> None:
        if node.op_type in _SHAPE_READERS:
            shape = self._tensors[node.input[0]].shape
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            dims = shape[bounds.get("start") : bounds.get("end")]
            results = [np.array(dims if node.op_type == "Shape" else math.prod(shape), np.int64)]
        else:
            inputs = [numpy_helper.to_array(self._values[n]) if n else None for n in node.input]
            results = run_node(node, inputs, self._model)
        for name, result in zip(node.output, results, strict=True):
            self._store_value(name, numpy_helper.from_array(np.asarray(result)))

    def _store_value(self, name: str, value: TensorProto) -> None:
        self._values[name] = value
        self._tensors[name] = _Tensor(value.data_type, tuple(value.dims))


def _get_shape_operands(node: onnx.NodeProto) -> list[str]:
    indices = _SHAPE_OPERANDS.get(node.op_type)
    return [name for name in node.input[indices] if name] if indices else []


def _make_type(tensor: _Tensor) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(tensor.element_type, tensor.shape)

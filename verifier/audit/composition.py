"""Exports an expression graph as an ONNX model: X is its inputs, and Y some computed columns.

Each controller keeps its nodes and its element type. The surrounding arithmetic is float64. `vesper
check` compares stored models byte by byte, so the order and names of nodes are fixed.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from verifier.arrays import Array
from verifier.audit.controller import Controller
from verifier.audit.expression_graph import ExpressionGraph, ExpressionNode, is_column
from verifier.errors import InputError
from verifier.network.runtime import get_opset
from verifier.spec.formula import Linear

_DEFAULT_OPSET = 13
_MIN_IR_VERSION = 7


def compose_model(graph: ExpressionGraph, outputs: Sequence[int]) -> onnx.ModelProto:
    """Build a model of the columns `outputs`, from only the nodes that they depend on."""
    nodes = []
    required_columns = set(outputs)
    for node in reversed(graph.nodes):
        if required_columns.intersection(node.columns):
            required_columns.update(column for term in node.terms for column in term.terms)
            nodes.append(node)
    controllers = dict.fromkeys(node.controller for node in nodes if node.controller)
    composer = _ModelComposer(len(graph.names), list(controllers), required_columns)
    for node in reversed(nodes):
        composer.add_expression(node)
    return composer.build_model(outputs)


class _ModelComposer:
    def __init__(
        self, input_count: int, controllers: list[Controller], required_columns: set[int]
    ) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._required_columns = required_columns
        self._widths = {"X": input_count}
        self._locations = {column: ("X", column) for column in range(input_count)}
        self._opset = max(
            (get_opset(controller.proto) for controller in controllers), default=_DEFAULT_OPSET
        )
        self._sources = {
            controller: _convert_to_opset(controller, self._opset) for controller in controllers
        }
        self._weights = {
            controller: {
                tensor.name: self._add_constant(tensor) for tensor in source.graph.initializer
            }
            for controller, source in self._sources.items()
        }

    def add_expression(self, node: ExpressionNode) -> None:
        tensor = self._add_terms(node.terms)
        if node.controller:
            self._add_controller(node.controller, tensor, node.columns)
        else:
            if node.is_relu:
                tensor = self._add_node("Relu", tensor)
            self._register_columns(tensor, node.columns)

    def build_model(self, outputs: Sequence[int]) -> onnx.ModelProto:
        self._nodes.append(helper.make_node("Identity", [self._gather_columns(outputs)], ["Y"]))
        x, y = (
            helper.make_tensor_value_info(name, TensorProto.DOUBLE, [1, width])
            for name, width in (("X", self._widths["X"]), ("Y", len(outputs)))
        )
        sources = self._sources.values()
        opsets = {
            opset.domain: opset.version for source in sources for opset in source.opset_import
        }
        opsets = {domain: v for domain, v in opsets.items() if domain != "ai.onnx"}
        return helper.make_model(
            helper.make_graph(self._nodes, "requirement", [x], [y], self._constants),
            opset_imports=[helper.make_opsetid(*o) for o in (opsets | {"": self._opset}).items()],
            ir_version=max([_MIN_IR_VERSION, *(source.ir_version for source in sources)]),
            producer_name="Vesper",
        )

    def _add_terms(self, terms: Sequence[Linear]) -> str:
        if all(map(is_column, terms)):
            return self._gather_columns([column for term in terms for column in term.terms])
        # Entire tensors are read, so that no Gather is needed; zero weights are dropped on loading.
        tensor_names = {self._locations[column][0] for term in terms for column in term.terms}
        tensors = sorted(tensor_names) or ["X"]
        starts = np.cumsum([0, *(self._widths[tensor] for tensor in tensors)])
        weights = np.zeros((starts[-1], len(terms)))
        for k, term in enumerate(terms):
            for column, coefficient in term.terms.items():
                tensor, index = self._locations[column]
                weights[starts[tensors.index(tensor)] + index, k] = coefficient
        bias = np.array([term.constant for term in terms], np.float64)
        return self._add_node("Gemm", self._concatenate_tensors(tensors), weights, bias)

    def _add_controller(self, controller: Controller, tensor: str, columns: Sequence[int]) -> None:
        means, scales = controller.normalisation
        if means.any():
            tensor = self._add_node("Sub", tensor, means)
        tensor = self._add_node("Div", tensor, scales)
        names = dict(self._weights[controller])
        model = controller.model
        for port in model.inputs:
            part = self._select_indices(tensor, port.variables.ravel(), len(means))
            shaped = self._add_node("Reshape", part, np.array(port.variables.shape, np.int64))
            names[port.name] = self._add_node("Cast", shaped, to=port.element_type)
        graph = self._sources[controller].graph
        prefix = f"copy{~columns[0]}/"
        output_types = {info.name: info.type for info in graph.output}
        remaining_columns = list(columns)
        used_outputs = []
        for port in model.outputs:
            port_columns = remaining_columns[: port.variables.size]
            remaining_columns = remaining_columns[port.variables.size :]
            if self._required_columns.intersection(port_columns):
                if port.class_names or output_types[port.name].HasField("sequence_type"):
                    cause = f"output '{port.name}' is text or a ZipMap; export plain scores"
                    raise InputError(f"{model.name}: {cause}")
                used_outputs.append((names.get(port.name, prefix + port.name), port_columns))
        self._nodes += [_rename_tensors(node, names, prefix) for node in graph.node]
        for name, port_columns in used_outputs:
            flat = self._add_node("Reshape", name, np.array([1, len(port_columns)], np.int64))
            self._register_columns(
                self._add_node("Cast", flat, to=TensorProto.DOUBLE), port_columns
            )

    def _gather_columns(self, columns: Sequence[int]) -> str:
        locations = (self._locations[column] for column in columns)
        slices = []
        for tensor, group in groupby(locations, key=lambda location: location[0]):
            indices = np.array([index for _, index in group])
            slices.append(self._select_indices(tensor, indices, self._widths[tensor]))
        return self._concatenate_tensors(slices)

    def _select_indices(self, tensor: str, indices: Array, width: int) -> str:
        if np.array_equal(indices, np.arange(width)):
            return tensor
        return self._add_node("Gather", tensor, indices.astype(np.int64), axis=1)

    def _concatenate_tensors(self, tensors: Sequence[str]) -> str:
        return tensors[0] if len(tensors) == 1 else self._add_node("Concat", *tensors, axis=1)

    def _register_columns(self, tensor: str, columns: Sequence[int]) -> None:
        self._widths[tensor] = len(columns)
        self._locations |= {column: (tensor, index) for index, column in enumerate(columns)}

    def _add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [
            i if isinstance(i, str) else self._add_constant(numpy_helper.from_array(i))
            for i in inputs
        ]
        result = f"{operator.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def _add_constant(self, tensor: TensorProto) -> str:
        constant = TensorProto()
        constant.CopyFrom(tensor)
        constant.name = f"constant{len(self._constants)}"
        self._constants.append(constant)
        return constant.name


def _convert_to_opset(controller: Controller, opset: int) -> onnx.ModelProto:
    if get_opset(controller.proto) == opset:
        return controller.proto
    try:
        return version_converter.convert_version(controller.proto, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        cause = f"cannot be converted to opset {opset}, which the other network has"
        raise InputError(f"{controller.model.name}: {cause}") from error


def _rename_tensors(node: onnx.NodeProto, names: dict[str, str], prefix: str) -> onnx.NodeProto:
    """Copy `node` with its subgraphs. Tensors are renamed by `names`, or else get `prefix`."""

    def rename_tensor(name: str) -> str:
        return name and names.get(name, prefix + name)

    def rename_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
        for child in nodes:
            child.name = child.name and prefix + child.name
            child.input[:] = [*map(rename_tensor, child.input)]
            child.output[:] = [*map(rename_tensor, child.output)]
            for graph in (attribute.g for attribute in child.attribute):
                for info in chain(graph.input, graph.output, graph.value_info, graph.initializer):
                    info.name = rename_tensor(info.name)
                rename_nodes(graph.node)

    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    rename_nodes([copy])
    return copy

"""Replaces sparse initializers and sparse `Constant` values by dense tensors."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from verifier.errors import InputError
from verifier.network.builder import MAX_WEIGHTS
from verifier.network.onnx.traversal import iterate_subgraphs


def densify_tensors(main_graph: onnx.GraphProto) -> None:
    """Convert the sparse tensors of `main_graph` and its subgraphs in place."""
    graphs = [main_graph, *iterate_subgraphs(main_graph.node)]
    initializers = [(graph, tensor) for graph in graphs for tensor in graph.sparse_initializer]
    constants = [
        (f"node '{node.name or index}' (Constant)", attribute)
        for graph in graphs
        for index, node in enumerate(graph.node)
        if node.op_type == "Constant"
        for attribute in node.attribute
        if attribute.name == "sparse_value"
    ]
    labelled = [(_label_initializer(tensor), tensor) for _, tensor in initializers]
    labelled += [(label, attribute.sparse_tensor) for label, attribute in constants]
    element_count = 0
    for label, tensor in labelled:  # onnxruntime also converts those that no output needs
        element_count += abs(math.prod(tensor.dims))
        if element_count > MAX_WEIGHTS:
            raise InputError(
                f"{label}: with shape {list(tensor.dims)}, the sparse tensors are past the limit "
                f"of {MAX_WEIGHTS:,} elements"
            )
    for graph, tensor in initializers:
        graph.initializer.append(_convert_to_dense(tensor, _label_initializer(tensor)))
    for graph, _ in initializers:
        graph.ClearField("sparse_initializer")
    for label, attribute in constants:
        dense = _convert_to_dense(attribute.sparse_tensor, label)
        attribute.CopyFrom(helper.make_attribute("value", dense))


def _label_initializer(tensor: onnx.SparseTensorProto) -> str:
    return f"sparse initializer '{tensor.values.name}'"


def _convert_to_dense(tensor: onnx.SparseTensorProto, label: str) -> onnx.TensorProto:
    """The indices are flat, with shape (count,), or coordinates, with shape (count, rank)."""
    try:
        values = numpy_helper.to_array(tensor.values)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if values.size:
            indices = numpy_helper.to_array(tensor.indices)
            if indices.ndim == 2:
                indices = np.asarray(np.ravel_multi_index(tuple(indices.T), dense.shape))
            dense.reshape(-1)[indices] = values
        return numpy_helper.from_array(dense, tensor.values.name)
    except (ValueError, TypeError, KeyError, IndexError, NotImplementedError) as error:
        raise InputError(f"{label} is damaged: {error}") from error

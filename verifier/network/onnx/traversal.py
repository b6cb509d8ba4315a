"""Iteration over the nested graphs of an ONNX model."""

from collections.abc import Iterable, Iterator

import onnx


def get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def iterate_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """Yield the graphs in the attributes of `nodes`, at every depth."""
    for node in nodes:
        for graph in get_subgraphs(node):
            yield graph
            yield from iterate_subgraphs(graph.node)


def list_defined_names(graph: onnx.GraphProto) -> list[str]:
    """List the tensors that `graph` itself defines, without those of its subgraphs."""
    sparse_values = (tensor.values for tensor in graph.sparse_initializer)
    declared = [value.name for value in (*graph.input, *graph.initializer, *sparse_values)]
    return declared + [name for node in graph.node for name in node.output if name]

"""Replaces patterns of nodes by single nodes, before lowering.

A replacement has inputs and attributes that ONNX does not define, and only its rule reads it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from verifier.network.onnx.branches import FlatGraph, ScopedNode, select_sources
from verifier.network.onnx.graph_index import DEFAULT_DOMAINS, SHAPE_READERS, GraphIndex
from verifier.network.onnx.normalisation_patterns import match_normalisation
from verifier.network.onnx.rules import PLACEHOLDER_READERS, RULES, shapes

ABSORBED = "it is supported only as a part of the layer that reads it"
_SOFTMAXES = ("Softmax", "LogSoftmax")
# Their outputs are placeholders if their inputs are.
_FORWARDING_OPERATORS = {*shapes.RULES, "Resize", "Upsample", "Where", "If", "ReduceMax", "TopK"}
_FIRST_OPERATORS = {*_SOFTMAXES, "Sqrt", "IsNaN"}  # each pattern has one of these


def replace_patterns(
    graph: FlatGraph, inputs: Sequence[str], outputs: Sequence[str]
) -> list[ScopedNode]:
    """Return the nodes that `outputs` need. Those that a replacement absorbs are marked."""
    original = graph.select_needed_nodes(outputs)
    if not any(item.node.op_type in _FIRST_OPERATORS for item in original):
        return original
    index = GraphIndex([item.node for item in original], graph.initializers, inputs)
    items = [replace(item, node=_remove_nan_guard(index, item.node)) for item in original]
    needed = [item.node for item in select_sources(items, outputs)]
    index = GraphIndex(needed, graph.initializers, inputs)
    hidden = _find_hidden_tensors(index, outputs)
    items = [replace(item, node=_replace_node(index, item.node, hidden)) for item in items]
    remaining = set(select_sources(items, outputs))
    return [
        item if item in remaining else replace(item, node=_mark_absorbed(item.node))
        for item in items
    ]


def _replace_node(index: GraphIndex, node: onnx.NodeProto, hidden: set[str]) -> onnx.NodeProto:
    if node.domain not in DEFAULT_DOMAINS or index.activations.isdisjoint(node.input):
        return node
    if node.op_type in _SOFTMAXES and len(node.input) == 1:
        return _mark_softmax(index, node, node.output[0] in hidden)
    if node.op_type in ("Div", "Mul"):
        return match_normalisation(index, node) or node
    if node.op_type == "ReduceLogSumExp" and _normalises_final_softmax(index, node, hidden):
        return _mark_absorbed(node)
    return node


def _copy_node(node: onnx.NodeProto, inputs: Sequence[str], **attributes: Any) -> onnx.NodeProto:
    copy = helper.make_node(node.op_type, inputs, node.output, node.name, **attributes)
    copy.attribute.extend(node.attribute)
    return copy


def _mark_absorbed(node: onnx.NodeProto) -> onnx.NodeProto:
    """Such a node adds no rows. It is still folded if its inputs are constant."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.doc_string = ABSORBED
    return copy


def _remove_nan_guard(index: GraphIndex, node: onnx.NodeProto) -> onnx.NodeProto:
    """Replace Where(IsNaN(x), _, y) by y, if a proof about y must exclude a NaN in x.

    PyTorch exports that after a masked Softmax x = y, and in Softshrink, whose gate reads x.
    """
    if node.op_type != "Where" or len(node.input) != 3:
        return node
    test = index.find_producer(node.input[0], "IsNaN")
    result = node.input[2]
    if choice := index.find_producer(result, "Where"):
        reader = index.find_producer(choice.input[0], "Greater", "Less")
        bounded = reader.input[:1] if reader else []
    else:
        bounded = [result] if index.find_producer(result, "Softmax") else []
    if test is None or list(test.input) != list(bounded):
        return node
    return helper.make_node("Identity", [result], node.output, node.name)


def _find_hidden_tensors(index: GraphIndex, outputs: Sequence[str]) -> set[str]:
    """Return the tensors that reach an operator which needs values, and none which does not."""
    final = set(outputs)
    computed: set[str] = set()
    for node in reversed(index.nodes):
        if node.op_type in SHAPE_READERS:
            continue
        if node.op_type in _FORWARDING_OPERATORS:
            for names in (final, computed):
                if not names.isdisjoint(node.output):
                    names.update(node.input)
        elif node.op_type in PLACEHOLDER_READERS:
            final.update(node.input)
        elif node.op_type in RULES:
            computed.update(node.input)
    return computed - final


def _mark_softmax(index: GraphIndex, node: onnx.NodeProto, is_hidden: bool) -> onnx.NodeProto:
    """Attach the constant masks before a Softmax, each as a value and a condition or none."""
    logits = node.input[0]
    masks: list[str] = []
    polarities: list[int] = []
    while mask := index.find_producer(logits, "Add", "Where"):
        operands = mask.input[-2:]
        is_activation = [name in index.activations for name in mask.input]
        if sum(is_activation) != 1 or sum(is_activation[-2:]) != 1:
            break
        polarity = int(is_activation[-1])  # the value of the condition that selects the constant
        logits = operands[polarity]
        masks[:0] = operands[1 - polarity], mask.input[0] if mask.op_type == "Where" else ""
        polarities.insert(0, polarity)
    literals = [index.find_literal(name) for name in masks[::2]]
    if not (is_hidden or any(value is not None and np.isinf(value).any() for value in literals)):
        return node
    readers = index.readers.get(node.output[0], [])
    is_linear = [
        reader.op_type in ("MatMul", "Gemm", "ReduceSum", "ReduceMean")
        and not index.activations.issuperset([*reader.input, ""][:2])
        for reader in readers
    ]
    return _copy_node(
        node,
        [logits, *masks],
        is_hidden=1,
        mask_polarities=polarities or None,
        has_divisor=int(index.find_producer(logits, "Div") is not None),
        has_linear_readers=int(bool(readers) and all(is_linear)),
    )


def _normalises_final_softmax(index: GraphIndex, node: onnx.NodeProto, hidden: set[str]) -> bool:
    """Whether `node` is part of Softmax(z - logsumexp(z)), which needs no rows for it."""
    return any(
        reader.op_type == "Softmax" and reader.output[0] not in hidden
        for difference in index.readers.get(node.output[0], [])
        if difference.op_type == "Sub" and difference.input[0] == node.input[0]
        for reader in index.readers.get(difference.output[0], [])
    )

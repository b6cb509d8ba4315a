"""Finds layer and RMS normalisations that an exporter has decomposed.

onnxruntime fuses them into kernels whose errors differ from those of the separate nodes. So each
becomes one node, whose error model covers both.
"""

from contextlib import suppress

import numpy as np
import onnx
from onnx import helper

from verifier.network.onnx.graph_index import GraphIndex

_COPYING_OPERATORS = "Identity", "Dropout", "Cast"
_NEUTRAL_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def match_normalisation(index: GraphIndex, node: onnx.NodeProto) -> onnx.NodeProto | None:
    """Replace d / sqrt(mean(d^2) + epsilon), where d may be x - mean(x).

    The replacement's inputs are x, no scale and no bias, epsilon, the exponent, and the axes of the
    variance and of the mean.
    """
    for numerator_index in (0, 1) if node.op_type == "Mul" else (0,):
        # A malformed node has too few inputs, and lowering reports it.
        with suppress(LookupError, ValueError):
            return _Matcher(index).match_quotient(node, numerator_index)
    return None


class _Matcher:
    """Its methods raise LookupError where the graph differs from the pattern."""

    def __init__(self, index: GraphIndex) -> None:
        self._index = index
        self._cast_types: set[int] = set()

    def match_quotient(self, node: onnx.NodeProto, numerator_index: int) -> onnx.NodeProto:
        index = self._index
        numerator = node.input[numerator_index]
        divisor = node.input[1 - numerator_index]
        if node.op_type == "Mul":
            inverse = self._get_producer(divisor, "Reciprocal", "Div")
            if inverse.op_type == "Div" and not self._is_literal(inverse.input[0], 1):
                raise LookupError(divisor)
            divisor = inverse.input[-1]
        total = self._get_producer(self._get_producer(divisor, "Sqrt").input[0], "Add")
        epsilon_index = int(total.input[0] in index.activations)
        epsilon = total.input[epsilon_index]
        variance = self._get_producer(total.input[1 - epsilon_index], "ReduceMean")
        square = self._get_producer(variance.input[0], "Pow", "Mul")
        exponent = square.input[1] if square.op_type == "Pow" else ""
        for factor in square.input[:1] if exponent else square.input:
            self._require_equal(factor, numerator)
        x, mean = self._match_centring(numerator)
        is_fused = bool(exponent and mean)  # this fusion does not even check the exponent
        is_other_power = exponent and index.find_literal(exponent) is not None
        is_other_power = is_other_power and not self._is_literal(exponent, 2)
        if not is_fused and (is_other_power or len(self._cast_types) > 1):
            raise LookupError(numerator)
        reductions = [variance, mean or variance]
        axes = [[*reduction.input, ""][1] for reduction in reductions]
        replacement = helper.make_node(
            "LayerNormalization" if mean else "RMSNormalization",
            [x, "", "", epsilon, exponent, *axes],
            node.output,
            node.name,
            is_decomposed=1,
            cast_types=sorted(self._cast_types) or None,
            may_replace_epsilon=int(
                bool(exponent) and not self._is_fusable(epsilon, epsilon_index)
            ),
        )
        for prefix, reduction in zip(("variance", "mean"), reductions, strict=True):
            for attribute in reduction.attribute:
                replacement.attribute.append(attribute)
                replacement.attribute[-1].name = f"{prefix}_{attribute.name}"
        return replacement

    def _match_centring(self, name: str) -> tuple[str, onnx.NodeProto | None]:
        """Return x and the ReduceMean if `name` is x - mean(x), and else `name` and None."""
        cast_types = set(self._cast_types)
        with suppress(LookupError):
            difference = self._get_producer(name, "Sub")
            mean = self._get_producer(difference.input[1], "ReduceMean")
            self._require_equal(difference.input[0], mean.input[0])
            return difference.input[0], mean
        self._cast_types = cast_types
        return name, None

    def _skip_copies(self, name: str) -> str:
        """Return the source of `name`, before the nodes that the optimiser may remove."""
        while node := self._index.find_producer(name, *_COPYING_OPERATORS, *_NEUTRAL_ELEMENTS):
            neutral = _NEUTRAL_ELEMENTS.get(node.op_type)
            if neutral is None or self._is_literal(node.input[1], neutral):
                name = node.input[0]
            elif node.op_type in ("Add", "Mul") and self._is_literal(node.input[0], neutral):
                name = node.input[1]
            else:
                break
            self._cast_types.update(item.i for item in node.attribute if item.name == "to")
        return name

    def _get_producer(self, name: str, *operators: str) -> onnx.NodeProto:
        node = self._index.find_producer(self._skip_copies(name), *operators)
        if node is None:
            raise LookupError(name)
        return node

    def _require_equal(self, first: str, second: str) -> None:
        if self._index.are_equal(first, second):
            return
        if not self._index.are_equal(self._skip_copies(first), self._skip_copies(second)):
            raise LookupError(first)

    def _is_literal(self, name: str, expected: float) -> bool:
        value = self._index.find_literal(name)
        return value is not None and value.size == 1 and value.item() == expected

    def _is_fusable(self, epsilon: str, input_index: int) -> bool:
        """Whether the fusions are certain to read `epsilon`, and not to use their default."""
        value = self._index.find_literal(epsilon)
        is_stored = value is not None and value.dtype == np.float32
        return is_stored and input_index == 1 and epsilon not in self._index.inputs

"""Look-ups in a flat ONNX graph, for matching patterns of nodes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod

import onnx
from onnx import helper, numpy_helper

from verifier.arrays import Array

DEFAULT_DOMAINS = ("", "ai.onnx")
SHAPE_READERS = ("Shape", "Size")
_MAX_SHARED_ELEMENTS = 8  # onnxruntime merges equal constants up to this size


class GraphIndex:
    """The producer and the readers of each tensor, and whether its values depend on the inputs."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        initializers: Mapping[str, onnx.TensorProto],
        inputs: Sequence[str],
    ) -> None:
        self.nodes = nodes
        self.inputs = set(inputs)
        self.activations = self.inputs - initializers.keys()
        self.readers: dict[str, list[onnx.NodeProto]] = {}
        self._initializers = initializers
        self._producers: dict[str, onnx.NodeProto] = {}
        read_names = {""}
        for node in nodes:
            # A tensor that is read before it is computed has no producer, so no path is a cycle.
            read_names.update(node.input)
            self._producers |= {name: node for name in node.output if name not in read_names}
            if node.op_type in SHAPE_READERS:
                continue
            for name in node.input:
                self.readers.setdefault(name, []).append(node)
            if not self.activations.isdisjoint(node.input):
                self.activations.update(filter(None, node.output))

    def find_producer(self, name: str, *operators: str) -> onnx.NodeProto | None:
        node = self._producers.get(name)
        is_match = node is not None and node.op_type in operators and node.domain in DEFAULT_DOMAINS
        return node if is_match else None

    def find_literal(self, name: str) -> Array | None:
        """Return the value of an initializer or of a Constant node."""
        tensor = self._find_stored_tensor(name)
        return None if tensor is None else numpy_helper.to_array(tensor)

    def are_equal(self, first: str, second: str) -> bool:
        """Whether the same operators compute both tensors from the same values."""
        return self._value_numbers.get(first, first) == self._value_numbers.get(second, second)

    def _find_stored_tensor(self, name: str) -> onnx.TensorProto | None:
        node = self.find_producer(name, "Constant")
        if node is None or not node.attribute:
            return self._initializers.get(name)
        value = helper.get_attribute_value(node.attribute[0])
        return value if isinstance(value, onnx.TensorProto) else None

    @cached_property
    def _value_numbers(self) -> dict[str, str]:
        """For each tensor, the first that has the same expression."""
        numbers: dict[str, str] = {}
        first_names: dict[object, str] = {}
        for name in (*self._initializers, *self._producers):
            tensor = self._find_stored_tensor(name)
            if tensor is not None and prod(tensor.dims) <= _MAX_SHARED_ELEMENTS:
                value = numpy_helper.to_array(tensor)
                numbers[name] = first_names.setdefault((value.dtype, str(value.tolist())), name)
        for node in self.nodes:
            if node.op_type == "Constant":
                continue
            operands = tuple(numbers.get(name, name) for name in node.input)
            attributes = tuple(sorted(item.SerializeToString() for item in node.attribute))
            for position, name in enumerate(node.output):
                key = node.domain, node.op_type, operands, attributes, position
                is_copy = node.op_type in ("Identity", "Dropout") and operands and position == 0
                numbers[name] = operands[0] if is_copy else first_names.setdefault(key, name)
        return numbers

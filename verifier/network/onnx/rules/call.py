"""The argument and the results of an operator's lowering rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from verifier.arrays import Array, Floats, Ints
from verifier.errors import InputError
from verifier.network.builder import Builder, LayerSource
from verifier.network.float_types import ROUNDOFF
from verifier.network.runtime import get_opset
from verifier.numerics.rounding import DOUBLE, HALF


@dataclass(frozen=True)
class SymbolicTensor:
    """A tensor that depends on the network's inputs."""

    variables: Ints
    element_type: int = onnx.TensorProto.UNDEFINED  # the lowering sets it, after the rule


@dataclass(frozen=True)
class UnsupportedTensor:
    """A tensor that cannot be lowered. That is an error only if a property depends on it."""

    cause: str
    producer: Call


type Value = SymbolicTensor | UnsupportedTensor | Array | None


@dataclass(frozen=True)
class Call:
    """One ONNX node, with the values of its inputs."""

    builder: Builder
    model: onnx.ModelProto
    node: onnx.NodeProto
    inputs: Sequence[Value]
    inexact_constants: tuple[int, ...] = ()  # indices of the inputs that constant_errors.py tracks

    @property
    def opset(self) -> int:
        return get_opset(self.model)

    @cached_property
    def output_type(self) -> int:
        match self.node.op_type:
            case "Cast":
                return int(self.get_attribute("to"))
            case "Scaler":
                return onnx.TensorProto.FLOAT
            case "ArgMax" | "ArgMin":
                return onnx.TensorProto.INT64
            case "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual":
                return onnx.TensorProto.BOOL
            case "Where" | "If":
                return self.get_input_type(1)
        return self.get_input_type(0)

    @cached_property
    def roundoff(self) -> float:
        """The unit roundoff of the coarser of the first input's type and the output's."""
        types = self.get_input_type(0), self.output_type
        return max(ROUNDOFF.get(element_type, DOUBLE) for element_type in types)

    def get_input_type(self, index: int) -> int:
        value = self.inputs[index]
        if isinstance(value, SymbolicTensor):
            return value.element_type
        return int(helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype))

    def list_constants(self) -> list[Array | None]:
        """Return all inputs as constants, with None for an omitted input."""
        return [
            self.get_constant(i) if self.has_input(i) else None for i in range(len(self.inputs))
        ]

    def get_attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        # ONNX stores float attributes, and so their defaults, in float32.
        return float(np.float32(default)) if isinstance(default, float) else default

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def is_symbolic(self, index: int) -> bool:
        return isinstance(self.inputs[index], SymbolicTensor)

    def is_decision(self, index: int) -> bool:
        """Whether gates make each of the input's elements 0 or 1."""
        value = self.inputs[index]
        return isinstance(value, SymbolicTensor) and self.builder.are_decisions(value.variables)

    def reads_placeholders(self, index: int) -> bool:
        value = self.inputs[index]
        placeholders = list(self.builder.output_placeholders)
        if not placeholders or not isinstance(value, SymbolicTensor):
            return False
        return bool(np.isin(value.variables, placeholders).any())

    def find_producer(self, index: int, *operators: str) -> Call | None:
        """Return the call that produces input `index`, if it is unsupported and in `operators`."""
        value = self.inputs[index]
        if isinstance(value, UnsupportedTensor) and value.producer.node.op_type in operators:
            return value.producer
        return None

    def get_variables(self, index: int) -> Ints:
        """Return input `index` as variables. A constant becomes variables with no terms."""
        value = self.inputs[index]
        return (
            value.variables
            if isinstance(value, SymbolicTensor)
            else self.builder.add_constants(value)
        )

    def read_operand(self, index: int) -> Ints:
        """Return input `index` as the variables that the kernel reads, for use in exact rows.

        The runtime may skip a float16 rounding for one reader of a value and not for another.
        """
        variables = self.get_variables(index)
        if self.get_input_type(index) != onnx.TensorProto.FLOAT16:
            return variables
        with self.builder.use_source(LayerSource(self.node.op_type, roundoff=HALF)):
            return self.builder.add_rounding(variables, 0 if self.is_symbolic(index) else HALF)

    def get_exact_floats(self, index: int, default: Any = None) -> Floats:
        """Return a constant for use in exact rows, which cannot account for an error in it."""
        if index in self.inexact_constants:
            raise InputError(
                f"input '{self.node.input[index]}' is computed with a float16 rounding that the "
                "runtime may skip, and only an exact constant is supported there"
            )
        return self.get_floats(index, default)

    def get_constant(self, index: int, default: Any = None) -> Array:
        value = self.inputs[index] if self.has_input(index) else default
        if isinstance(value, SymbolicTensor):
            raise InputError(
                f"input '{self.node.input[index]}' depends on the network's input, "
                "and only a constant is supported there"
            )
        return np.asarray(value)

    def get_floats(self, index: int, default: Any = None) -> Floats:
        return self.get_constant(index, default).astype(np.float64)


type Rule = Callable[[Call], Ints | list[Value]]

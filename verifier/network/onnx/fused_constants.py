"""The errors of scalars that onnxruntime's optimiser replaces by nearby ones.

Each error is given to the node that holds the scalar, so it needs no knowledge of the pattern that
the optimiser matches, perhaps after it has removed or merged other nodes.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx

from verifier.network.onnx.rules.call import Call
from verifier.numerics.function_errors import FUSED_CONSTANT_TOLERANCE
from verifier.numerics.rounding import SINGLE

FUSED_GATES = frozenset(("Erf", "Tanh", "HardSigmoid"))
_GELU_CONSTANTS = 0.5, 1.0, math.sqrt(2), math.sqrt(2 / math.pi), 0.044715
_MAX_FUSED_SCALE = 1e12  # the float32 product of three scales neither overflows nor underflows


def measure_gelu_mismatch(value: float) -> float:
    """Return the relative change of `value` in a fused GELU, if that is more than a rounding."""
    return max(_measure_mismatch(value, expected) for expected in _GELU_CONSTANTS)


def get_hard_sigmoid_line(node: onnx.NodeProto) -> tuple[float, float, float]:
    """Return alpha, beta, and the sum of their relative changes in a fused HardSwish."""
    attributes = {attribute.name: attribute.f for attribute in node.attribute}
    alpha = attributes.get("alpha", float(np.float32(0.2)))
    beta = attributes.get("beta", 0.5)
    return alpha, beta, _measure_mismatch(alpha, 1 / 6) + _measure_mismatch(beta, 0.5)


def _measure_mismatch(value: float, expected: float) -> float:
    mismatch = abs(value / expected - 1)
    is_replaced = SINGLE < mismatch <= FUSED_CONSTANT_TOLERANCE
    return mismatch * (1 + 2 * FUSED_CONSTANT_TOLERANCE) if is_replaced else 0.0


@dataclass(frozen=True)
class ScalarFusions:
    """Which of the optimiser's fusions a model may have."""

    has_gated_product: bool  # whether it has a product of activations, and a gate that is fused
    has_matmul: bool

    def bound_error(self, call: Call) -> tuple[float, float]:
        """Return the relative and the absolute error that a replaced scalar adds to `call`."""
        operator = call.node.op_type
        if operator == "HardSigmoid" and self.has_gated_product:
            *_, mismatch = get_hard_sigmoid_line(call.node)
            return mismatch, mismatch
        if operator not in ("Add", "Sub", "Mul", "Div", "Pow"):
            return 0.0, 0.0
        scalars = [item for item in call.inputs if isinstance(item, np.ndarray) and item.size == 1]
        if len(scalars) != 1:
            return 0.0, 0.0
        value = float(scalars[0].item())
        if operator == "Pow":
            is_replaced = self.has_gated_product and _measure_mismatch(value, 3)
            return 0.0, math.inf if is_replaced else 0.0
        mismatch = measure_gelu_mismatch(value) if self.has_gated_product else 0.0
        if call.output_type == onnx.TensorProto.DOUBLE:
            mismatch += self._measure_narrowing(operator, value)
        if operator in ("Add", "Sub"):
            return 0.0, mismatch * abs(value)
        return (mismatch, 0.0) if mismatch < math.inf else (0.0, math.inf)

    def _measure_narrowing(self, operator: str, value: float) -> float:
        """Return the relative error of a float64 scalar, which the optimiser reads as float32."""
        stored = float(np.float32(value))
        if operator in ("Add", "Sub"):
            return float(stored == 0)  # the node is removed
        if self.has_matmul and value:  # a fused scale: the scalar, its reciprocal and their product
            if not 1 / _MAX_FUSED_SCALE < abs(value) < _MAX_FUSED_SCALE:
                return math.inf
            return 0.0 if abs(math.frexp(value)[0]) == 0.5 else 4 * SINGLE
        return 2 * abs(value - 1) if stored == 1 else 0.0  # the node is removed

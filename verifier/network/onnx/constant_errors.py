"""Constants whose value, or whose use, depends on onnxruntime's optimisation level.

The runtime may skip the roundings of float16 constants that it computes. It may also fuse
DequantizeLinear and a matrix product into MatMulNBits, which rounds the activations to 8 bits.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.onnx.rules.call import Call
from verifier.network.onnx.rules.shapes import REARRANGING_OPERATORS
from verifier.network.runtime import run_node
from verifier.numerics.rounding import HALF, SINGLE
from verifier.numerics.runtime_errors import (
    QUANTISED_ACTIVATION_DIVISOR,
    QUANTISED_ACTIVATION_FACTOR,
    QUANTISED_SUM_STEPS,
    QUANTISED_UNDERFLOW,
)

# Monotone in each argument, or linear, so the extremes over a box are at its corners.
_MONOTONE = ("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal", "Exp", "Log")
_COPYING = (*REARRANGING_OPERATORS, "Identity", "Flatten", "ConstantOfShape", "Constant")
# Their rows' weights and biases are the constants themselves.
_LINEAR_READERS = ("Add", "Sub", "Sum", "Mul", "MatMul", "Gemm", "Conv", "ConvTranspose", "PRelu")
_HALF_UNDERFLOW = FLOAT_TYPES[HALF].underflow


class ConstantRowErrors(NamedTuple):
    """The error that inexact constants add to a row's `Enclosure`."""

    weight_error: float = 0.0  # the absolute error of each weight, and of the bias
    quantisation_step: float = 0.0  # of the weights, if the activations may be quantised

    def compute_terms(self, entry_counts: Array, absolute_sums: Floats) -> tuple[Floats, Floats]:
        """Return the base and the operand rate, from each row's entry count and sum of |w|."""
        base = np.full(len(entry_counts), self.weight_error)
        operand_rate = np.where(entry_counts > 0, self.weight_error, 0.0) * entry_counts
        if self.quantisation_step:
            operand_rate += (
                absolute_sums / QUANTISED_ACTIVATION_DIVISOR * QUANTISED_ACTIVATION_FACTOR
            )
            stored_sum = QUANTISED_SUM_STEPS * self.quantisation_step * entry_counts
            operand_rate += stored_sum * np.expm1((entry_counts + 8) * SINGLE)
            base += absolute_sums * QUANTISED_UNDERFLOW
        return base, operand_rate


class ConstantErrors:
    """Tracks such constants through constant folding."""

    def __init__(self) -> None:
        self._errors: dict[str, Floats] = {}  # absolute, for each element
        self._steps: dict[str, float] = {}
        self._dequantised: set[str] = set()  # the direct outputs of DequantizeLinear

    def record_folding(self, call: Call, results: Sequence[Array]) -> None:
        node = call.node
        if node.op_type == "DequantizeLinear":
            self._steps[node.output[0]] = float(np.abs(call.get_floats(1)).max(initial=0))
            self._dequantised.add(node.output[0])
        elif steps := [self._steps[name] for name in node.input if name in self._steps]:
            self._steps |= dict.fromkeys(node.output, max(steps))
        has_error = any(name in self._errors for name in node.input)
        if has_error or any(result.dtype == np.float16 for result in results):
            for index, (name, result) in enumerate(zip(node.output, results, strict=False)):
                if result.dtype.kind == "f":
                    error = self._bound_error(call, index, result, has_error)
                    if error.any():
                        self._errors[name] = np.nan_to_num(error, nan=np.inf)

    def is_exact(self, name: str) -> bool:
        return name not in self._errors

    def list_inexact_inputs(self, call: Call) -> tuple[int, ...]:
        return tuple(index for index, name in enumerate(call.node.input) if name in self._errors)

    def get_row_errors(self, call: Call) -> ConstantRowErrors:
        """Return the errors of the rows of `call` that are due to its constant inputs."""
        node = call.node
        excess = 0.0
        for index, name in enumerate(node.input):
            if name in self._errors:
                # Every inexact float16 row allows for two roundings of its constants.
                covered = 2 * HALF * np.abs(call.get_floats(index)) if call.roundoff == HALF else 0
                excess = max(excess, float((self._errors[name] - covered).max(initial=0)))
        if node.op_type == "Gemm":
            excess *= max(abs(call.get_attribute("alpha", 1)), abs(call.get_attribute("beta", 1)))
        elif node.op_type == "Sum":
            excess *= len(node.input)
        elif excess and node.op_type not in _LINEAR_READERS:
            excess = np.inf
        if node.op_type not in ("MatMul", "Gemm"):
            return ConstantRowErrors(excess)
        is_never_fused = call.get_attribute("transB") and node.input[1] in self._dequantised
        step = 0.0 if is_never_fused else self._steps.get(node.input[1], 0.0)
        # In float16, onnxruntime 1.32's fused product returns zeros at two optimisation levels.
        return ConstantRowErrors(np.inf if step and call.roundoff == HALF else excess, step)

    def _bound_error(self, call: Call, index: int, result: Array, has_error: bool) -> Floats:
        operator = call.node.op_type
        value = result.astype(np.float64)
        rounding = np.zeros(result.shape)
        if result.dtype == np.float16:
            rounding += HALF * np.abs(value) + _HALF_UNDERFLOW
        if operator in _COPYING and not has_error:
            return np.zeros(result.shape)
        if operator == "DequantizeLinear" and not has_error:
            return HALF * np.abs(value)  # a multiple of a float16 scale does not underflow
        errors = [self._errors.get(name, 0.0) for name in call.node.input]
        if operator == "Cast":
            error = errors[0] + np.abs(call.get_floats(0) - value)
            return np.asarray(error + rounding if has_error else error)
        if operator in _COPYING:
            error_inputs = [
                np.broadcast_to(error, np.shape(constant)).astype(np.float32) * 1.001
                if isinstance(constant, np.ndarray) and constant.dtype.kind == "f"
                else constant
                for constant, error in zip(call.list_constants(), errors, strict=True)
            ]
            return run_node(call.node, error_inputs, call.model)[index].astype(np.float64)
        if operator not in _MONOTONE:
            return np.full(result.shape, np.inf) if has_error else rounding
        distance = np.zeros(result.shape)
        for signs in product((-1, 1) if has_error else (0,), repeat=len(errors)):
            shifts = enumerate(zip(signs, errors, strict=True))
            corner = [np.asarray(call.get_floats(k) + sign * error) for k, (sign, error) in shifts]
            exact = run_node(call.node, corner, call.model)[0]
            distance = np.maximum(distance, np.abs(exact - value))
        if operator in ("Div", "Reciprocal"):  # the divisor's interval must exclude 0
            distance = np.where(
                np.abs(call.get_floats(len(errors) - 1)) > errors[-1], distance, np.inf
            )
        return np.asarray(distance + (rounding + HALF * distance) if has_error else distance)

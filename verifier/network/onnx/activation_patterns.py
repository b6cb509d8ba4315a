"""Recognises an activation x * gate(x) that an exporter has decomposed into several nodes.

The nodes around the gate are expanded into polynomials, so neither their order nor that of their
operands matters. A pattern is c x (b + s G(q(x))), for scalars c, b and s and a polynomial q.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from verifier.arrays import Array, Floats
from verifier.network.nonlinear_operators import GELU, GELU_TANH, MISH, SILU
from verifier.network.onnx.fused_constants import get_hard_sigmoid_line, measure_gelu_mismatch
from verifier.network.onnx.graph_index import GraphIndex
from verifier.network.onnx.rules.self_gated import HARD_GATE, MAX_GAIN, SelfGatedActivation
from verifier.numerics.function_errors import GELU_TANH_SENSITIVITY
from verifier.numerics.rounding import GELU_TANH_TOLERANCE

GATES = frozenset(("Sigmoid", "Tanh", "Erf", "HardSigmoid"))
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
_MAX_DEPTH = 6  # of a polynomial's nodes
_TERM_COUNT = 4  # up to the cubic term


class Match(NamedTuple):
    source: str  # the tensor x
    activation: SelfGatedActivation
    inner_tensors: tuple[str, ...]  # between x and the product
    rank: int  # the highest of its constants', which broadcasting gives to the product


def list_products(index: GraphIndex) -> list[onnx.NodeProto]:
    """Return the Mul nodes of two activations."""
    return [
        node
        for node in index.nodes
        if node.op_type == "Mul"
        and len(node.input) == 2
        and index.activations.issuperset(node.input)
    ]


@dataclass(frozen=True)
class _Polynomial:
    coefficients: Floats  # from the constant term up
    tensors: tuple[str, ...] = ()  # the outputs of its nodes
    constants: tuple[Array, ...] = ()  # the scalars that those add or multiply by

    @property
    def degrees(self) -> list[int]:
        return list(np.flatnonzero(self.coefficients).tolist())


@dataclass(frozen=True)
class PatternMatcher:
    index: GraphIndex
    find_scalar: Callable[[str], Array | None]  # returns an exact constant with one element

    def match_product(self, node: onnx.NodeProto) -> Match | None:
        """Return the activation that the Mul `node` completes, if there is one."""
        for factor_name, gate_name in (node.input, node.input[::-1]):
            *_, gate_output = self._follow_chain(gate_name)
            gate_node = self.index.find_producer(gate_output, *GATES)
            if gate_node is None or len(gate_node.input) != 1:
                continue
            gate = self._expand(gate_name, gate_output)
            for source in self._follow_chain(factor_name):
                factor = self._expand(factor_name, source)
                if gate and factor and (match := self._match_gate(source, factor, gate, gate_node)):
                    return match
        return None

    def _follow_chain(self, name: str) -> Iterator[str]:
        """Yield `name`, and then the operand of each arithmetic node that has only one variable."""
        for _ in range(_MAX_DEPTH):
            yield name
            node = self.index.find_producer(name, *_ARITHMETIC)
            if node is None:
                return
            operands = [operand for operand in node.input if self.find_scalar(operand) is None]
            if len(operands) != 1:
                return
            (name,) = operands

    def _expand(self, name: str, variable: str, depth: int = 0) -> _Polynomial | None:
        """Return the tensor `name` as a polynomial of the tensor `variable`."""
        if name == variable:
            return _Polynomial(np.eye(_TERM_COUNT)[1])
        if (scalar := self.find_scalar(name)) is not None:
            return _Polynomial(np.eye(_TERM_COUNT)[0] * float(scalar.item()), constants=(scalar,))
        node = self.index.find_producer(name, *_ARITHMETIC)
        if node is None or depth == _MAX_DEPTH:
            return None
        operands = []
        for operand_name in node.input:
            if (operand := self._expand(operand_name, variable, depth + 1)) is None:
                return None
            operands.append(operand)
        coefficients = _apply_operator(node.op_type, [item.coefficients for item in operands])
        if coefficients is None:
            return None
        tensors = (name, *(tensor for operand in operands for tensor in operand.tensors))
        constants = tuple(constant for operand in operands for constant in operand.constants)
        if node.op_type == "Pow":  # the exponent is no factor, but has a rank
            constants = (*operands[0].constants * 3, *map(np.ones_like, operands[1].constants))
        return _Polynomial(coefficients, tensors, constants)

    def _match_gate(
        self, source: str, factor: _Polynomial, gate: _Polynomial, gate_node: onnx.NodeProto
    ) -> Match | None:
        argument_name = gate_node.input[0]
        tensors = [gate_node.output[0]]
        softplus = self.index.find_producer(argument_name, "Softplus")
        is_mish = softplus is not None and len(softplus.input) == 1 and gate_node.op_type == "Tanh"
        if softplus and is_mish:
            tensors.append(argument_name)
            argument_name = softplus.input[0]
        argument = self._expand(argument_name, source)
        if not argument or factor.degrees != [1] or gate.degrees not in ([1], [0, 1]):
            return None
        parts = factor, gate, argument
        tensors += [tensor for part in parts for tensor in part.tensors]
        constants = [constant for part in parts for constant in part.constants]
        magnitudes = [abs(float(constant.item())) for constant in constants]
        # The runtime's c x must not overflow, as the gate may be 0 there.
        is_bounded = len(factor.tensors) <= 1 and abs(factor.coefficients[1]) <= 1
        if not (is_bounded and all(magnitudes)):
            return None
        if not math.prod(max(value, 1 / value) for value in magnitudes) <= MAX_GAIN:
            return None
        if not (unit := _identify_gate(gate_node, argument, is_mish)):
            return None
        # x G(q(x)) = unit.weight f(unit.rate x) + unit.slope x
        shift, scale = factor.coefficients[1] * gate.coefficients[:2]
        activation = unit._replace(
            weight=scale * unit.weight,
            slope=scale * unit.slope + shift,
            node_count=len(tensors) + 1,
            constant_error=unit.constant_error + sum(map(measure_gelu_mismatch, magnitudes)),
        )
        rank = max((constant.ndim for constant in constants), default=0)
        return Match(source, activation, tuple(tensors), rank)


def _apply_operator(operator: str, operands: list[Floats]) -> Floats | None:
    """Return None for a higher degree, or for terms that cancel, whose errors would not."""
    first, second = operands[0], operands[-1]
    if len(operands) != (1 if operator == "Neg" else 2):
        return None
    if operator == "Neg":
        return -first
    if operator in ("Add", "Sub"):
        second = second if operator == "Add" else -second
        return first + second if (first * second >= 0).all() else None
    if operator == "Mul":
        return _multiply_polynomials(first, second)
    if second[1:].any() or second[0] == 0:
        return None
    if operator == "Div":
        return np.asarray(first / second[0])
    square = _multiply_polynomials(first, first)
    if square is not None and second[0] == 3:
        return _multiply_polynomials(square, first)
    return square if second[0] == 2 else None


def _multiply_polynomials(first: Floats, second: Floats) -> Floats | None:
    product = np.convolve(first, second)
    cancels = (np.abs(product) != np.convolve(np.abs(first), np.abs(second))).any()
    return None if cancels or product[_TERM_COUNT:].any() else product[:_TERM_COUNT]


def _identify_gate(
    node: onnx.NodeProto, argument: _Polynomial, is_mish: bool
) -> SelfGatedActivation | None:
    """Return x G(q(x)) as an activation, for the gate G of `node` and its `argument` q."""
    _, linear, _, cubic = argument.coefficients.tolist()
    if node.op_type == "Tanh" and not is_mish and argument.degrees == [1, 3]:
        rate = abs(linear) / math.sqrt(2 / math.pi)
        mismatch = abs(cubic / (0.044715 * linear * rate**2) - 1)
        is_close = mismatch * GELU_TANH_SENSITIVITY <= GELU_TANH_TOLERANCE
        return _build_odd_gate(GELU_TANH, math.copysign(rate, linear)) if is_close else None
    if argument.degrees != [1]:
        return None
    if is_mish or node.op_type == "Sigmoid":
        return SelfGatedActivation(MISH if is_mish else SILU, linear, 1 / linear)
    if node.op_type == "Erf":
        return _build_odd_gate(GELU, math.sqrt(2) * linear)
    if node.op_type == "Tanh":
        return _build_odd_gate(SILU, 2 * linear)
    alpha, beta, mismatch = get_hard_sigmoid_line(node)
    if not (0 <= beta <= 1 and 1 / MAX_GAIN <= abs(alpha) <= MAX_GAIN):
        return None
    rate = alpha * linear
    return SelfGatedActivation(HARD_GATE, rate, 1 / rate, offset=beta, constant_error=mismatch)


def _build_odd_gate(kind: int, rate: float) -> SelfGatedActivation:
    """Return x G(`rate` x), for the odd function G with f(z) = z (1 + G(z)) / 2."""
    return SelfGatedActivation(kind, abs(rate), 2 / rate, slope=-math.copysign(1, rate))

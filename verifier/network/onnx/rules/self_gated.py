"""Activations of the form x * gate(x): GELU, SiLU, Mish and HardSwish."""

from typing import NamedTuple

from verifier.arrays import Ints
from verifier.network.builder import Builder
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.nonlinear_operators import GELU, GELU_TANH, MISH, RELU, SILU, SQUARE
from verifier.network.onnx.rules.call import Call, Rule
from verifier.numerics.function_errors import PATTERN_NODE_ROUNDOFFS
from verifier.numerics.rounding import SINGLE
from verifier.numerics.runtime_errors import ACTIVATION_ROUNDOFFS

HARD_GATE = -1  # in place of a kind: f(z) = z clip(z + offset, 0, 1)
# The product of max(|c|, 1 / |c|) over a pattern's constants c is at most this. An inner value then
# overflows only where the gate is saturated, and an underflow is less than a rounding of the gate.
MAX_GAIN = 256


class SelfGatedActivation(NamedTuple):
    """y = `weight` f(`rate` x) + `slope` x, where f is the function of `kind`."""

    kind: int
    rate: float = 1.0
    weight: float = 1.0
    slope: float = 0.0
    offset: float = 0.5  # of a HARD_GATE, from 0 to 1
    node_count: int = 1  # of the pattern, or of the function that defines the operator
    constant_error: float = 0.0  # the sum of its constants' relative changes in a fusion


def add_activation(call: Call, activation: SelfGatedActivation) -> Ints:
    """Apply `activation` to input 0. The gate has an absolute error, so y's grows with |x|."""
    builder = call.builder
    x = call.get_variables(0)
    kind, rate, weight, slope, offset, node_count, constant_error = activation
    with builder.use_exact_rows():
        if kind == HARD_GATE:
            result = _add_hard_swish(builder, x, rate, offset)
        else:
            result = builder.combine([x], [rate], kind=kind)
        if slope:
            result = builder.combine([result, x], [weight, slope])
        elif weight != 1:
            result = builder.combine([result], [weight])
    roundoff_count = ACTIVATION_ROUNDOFFS + PATTERN_NODE_ROUNDOFFS * node_count
    gate_error = roundoff_count * max(call.roundoff, SINGLE) + 2 * constant_error
    return builder.add_rounding(
        result,
        absolute_error=MAX_GAIN * FLOAT_TYPES[call.roundoff].underflow,
        operand=x,
        operand_error=gate_error * (abs(weight * rate) + abs(slope)),
    )


def _add_hard_swish(builder: Builder, x: Ints, rate: float, offset: float) -> Ints:
    """With z = `rate` x, t = z + `offset` and h = clip(t, 0, 1), t h = h^2 + relu(t) - h. So

    z h = (h - offset / 2)^2 - offset^2 / 4 + relu(t) - h.
    """
    rectified = builder.combine([x], [rate], offset, RELU)
    complement = builder.combine([rectified], [-1], 1, RELU)  # 1 - h
    square = builder.combine([complement], [-1], 1 - offset / 2, SQUARE)
    return builder.combine([square, rectified, complement], [1, 1, 1], -1 - offset**2 / 4)


def _lower_gelu(call: Call) -> Ints:
    approximation = call.get_attribute("approximate", "none")
    if approximation not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not '{approximation}'")
    kind = GELU_TANH if approximation == "tanh" else GELU
    return add_activation(call, SelfGatedActivation(kind))


def _lower_swish(call: Call) -> Ints:
    if (alpha := call.get_attribute("alpha", 1.0)) == 0:
        return call.builder.combine([call.get_variables(0)], [0.5])
    return add_activation(call, SelfGatedActivation(SILU, alpha, 1 / alpha))


RULES: dict[str, Rule] = {
    "Gelu": _lower_gelu,
    "Swish": _lower_swish,
    "Mish": lambda call: add_activation(call, SelfGatedActivation(MISH)),
    "HardSwish": lambda call: add_activation(call, SelfGatedActivation(HARD_GATE, 1 / 6, 6)),
}

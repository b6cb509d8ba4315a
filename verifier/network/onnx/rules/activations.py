"""Activations. Those that are piecewise linear are lowered exactly, to ReLUs."""

from functools import partial

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.network.builder import Builder
from verifier.network.nonlinear_operators import OPERATORS, RELU, get_operator
from verifier.network.onnx.rules.call import Call, Rule
from verifier.network.onnx.rules.products import lower_parametric_relu

_INFINITE_LIMIT = float(np.finfo(np.float32).max)
_MAX_BASE_LIMIT = 1e3


def _lower_elementwise(call: Call, kind: int) -> Ints:
    builder = call.builder
    result = builder.combine([call.get_variables(0)], [1], kind=kind)
    runtime_error = get_operator(kind).runtime_error
    if result.size and runtime_error and (roundoffs := runtime_error.argument_roundoffs):
        builder.get_rounding(builder.layer_count - 1)["rate"] = roundoffs * call.roundoff
    return result


def _lower_leaky_relu(call: Call, slope: Floats | float) -> Ints:
    """Add slope * x + (1 - slope) * relu(x)."""
    rectified = _lower_elementwise(call, RELU)
    return call.builder.combine([call.get_variables(0), rectified], [slope, 1 - slope])


def _apply_limit(builder: Builder, x: Ints, limit: Floats, sign: int) -> Ints:
    """Add max(x, limit), or with `sign` -1 the minimum."""
    if np.all(sign * limit <= -_INFINITE_LIMIT):
        return x
    # limit + relu(x - limit) respects the limit exactly, but a large limit causes cancellation.
    if np.abs(limit).max() > _MAX_BASE_LIMIT:
        return builder.maximum(x, builder.add_constants(limit), sign)
    return builder.maximum(builder.add_constants(limit), x, sign)


def clamp_variables(builder: Builder, x: Ints, low: Floats, high: Floats) -> Ints:
    result = _apply_limit(builder, _apply_limit(builder, x, low, 1), high, -1)
    return builder.mark_non_negative(result) if low >= 0 and high >= 0 else result


def _lower_clip(call: Call) -> Ints:
    low = call.get_floats(1, call.get_attribute("min", -np.inf)).reshape(())
    high = call.get_floats(2, call.get_attribute("max", np.inf)).reshape(())
    return clamp_variables(call.builder, call.get_variables(0), low, high)


def _lower_hard_sigmoid(call: Call) -> Ints:
    slope = call.get_attribute("alpha", np.float32(0.2))
    offset = call.get_attribute("beta", 0.5)
    line = call.builder.combine([call.get_variables(0)], [slope], offset)
    return clamp_variables(call.builder, line, np.zeros(()), np.ones(()))


def _lower_extremum(call: Call, sign: int) -> Ints:
    indices = range(len(call.inputs))
    terms = np.broadcast_arrays(*(call.get_variables(i) for i in indices if call.is_symbolic(i)))
    result = call.builder.reduce_maximum(np.stack(terms, -1), sign)
    for limit in (call.get_floats(i) for i in indices if not call.is_symbolic(i)):
        result = _apply_limit(call.builder, np.broadcast_arrays(result, limit)[0], limit, sign)
    return result


RULES: dict[str, Rule] = {
    **{
        entry.name: partial(_lower_elementwise, kind=kind)
        for kind, entry in OPERATORS.items()
        if entry.runtime_error
    },
    "LeakyRelu": lambda call: _lower_leaky_relu(
        call, float(call.get_attribute("alpha", np.float32(0.01)))
    ),
    "PRelu": lambda call: (
        lower_parametric_relu(call)
        if call.is_symbolic(1)
        else _lower_leaky_relu(call, call.get_floats(1))
    ),
    "Abs": lambda call: call.builder.mark_non_negative(_lower_leaky_relu(call, -1.0)),
    "Clip": _lower_clip,
    "HardSigmoid": _lower_hard_sigmoid,
    "Max": partial(_lower_extremum, sign=1),
    "Min": partial(_lower_extremum, sign=-1),
}

"""Elementary functions: exact entries of the operator table, and then the runtime's error."""

import math
from functools import partial

from verifier.arrays import Ints
from verifier.network.nonlinear_operators import (
    ATAN,
    COS,
    ELU,
    ERF,
    EXP,
    FLOOR,
    LOG,
    RELU,
    SIN,
    SOFTSIGN,
    SQRT,
    TAN,
)
from verifier.network.onnx.rules.call import Call, Rule
from verifier.numerics.function_errors import (
    BOUNDED_FUNCTION_ROUNDOFFS,
    FUNCTION_ROUNDOFFS,
    POWER_ROUNDOFFS,
)
from verifier.numerics.rounding import SINGLE
from verifier.numerics.runtime_errors import ACTIVATION_ROUNDOFFS

_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _lower_function(call: Call, kind: int, relative: float = 0, absolute: float = 0) -> Ints:
    """The `relative` and `absolute` errors are in units of the roundoff."""
    result = call.builder.apply_function(kind, call.read_operand(0))
    return call.builder.add_rounding(result, relative * call.roundoff, absolute * call.roundoff)


def _lower_erf(call: Call) -> Ints:
    """Its allowance also covers a fused GELU, whose constants are float32 in every type."""
    error = ACTIVATION_ROUNDOFFS * max(call.roundoff, SINGLE)
    return _lower_function(call, ERF, absolute=error / call.roundoff)


def _lower_ceiling(call: Call) -> Ints:
    """ceil(x) = -floor(-x), which the runtime computes exactly."""
    with call.builder.use_exact_rows():
        floor = call.builder.combine([call.read_operand(0)], [-1], kind=FLOOR)
        return call.builder.combine([floor], [-1])


def _lower_hyperbolic_function(call: Call, sign: int) -> Ints:
    """Add (exp(x) + sign exp(-x)) / 2."""
    builder = call.builder
    x = call.read_operand(0)
    with builder.use_exact_rows():
        exponentials = [builder.combine([x], [direction], kind=EXP) for direction in (1, -1)]
        result = builder.combine(exponentials, [0.5, 0.5 * sign])
    return builder.add_rounding(result, FUNCTION_ROUNDOFFS * call.roundoff)


def _add_exponential_unit(call: Call, slope: float, depth: float, rate: float = 1.0) -> Ints:
    """Add `slope` x for x > 0, and otherwise `depth` (exp(`rate` x) - 1), with `rate` > 0."""
    builder = call.builder
    x = call.read_operand(0)
    with builder.use_exact_rows():
        result = builder.combine([x], [rate], kind=ELU)
        if not math.isclose(slope, depth * rate, rel_tol=1e-15):
            rectified = builder.apply_function(RELU, x)
            result = builder.combine([result, rectified], [depth, slope - depth * rate])
        elif depth != 1:
            result = builder.combine([result], [depth])
    absolute_error = BOUNDED_FUNCTION_ROUNDOFFS * call.roundoff * abs(depth)
    return builder.add_rounding(result, POWER_ROUNDOFFS * call.roundoff, absolute_error)


def _lower_selu(call: Call) -> Ints:
    gamma = call.get_attribute("gamma", _SELU_GAMMA)
    return _add_exponential_unit(call, gamma, gamma * call.get_attribute("alpha", _SELU_ALPHA))


def _lower_celu(call: Call) -> Ints:
    if not (alpha := call.get_attribute("alpha", 1.0)) > 0:
        raise ValueError(f"alpha must be positive, not {alpha}")
    return _add_exponential_unit(call, 1, alpha, 1 / alpha)


RULES: dict[str, Rule] = {
    "Sqrt": partial(_lower_function, kind=SQRT, relative=POWER_ROUNDOFFS),
    "Exp": partial(_lower_function, kind=EXP, relative=FUNCTION_ROUNDOFFS),
    "Log": partial(_lower_function, kind=LOG, relative=FUNCTION_ROUNDOFFS),
    "Tan": partial(_lower_function, kind=TAN, relative=FUNCTION_ROUNDOFFS),
    "Atan": partial(_lower_function, kind=ATAN, relative=FUNCTION_ROUNDOFFS),
    "Sin": partial(_lower_function, kind=SIN, absolute=BOUNDED_FUNCTION_ROUNDOFFS),
    "Cos": partial(_lower_function, kind=COS, absolute=BOUNDED_FUNCTION_ROUNDOFFS),
    "Softsign": partial(_lower_function, kind=SOFTSIGN, absolute=BOUNDED_FUNCTION_ROUNDOFFS),
    "Erf": _lower_erf,
    "Floor": lambda call: call.builder.apply_function(FLOOR, call.read_operand(0)),
    "Ceil": _lower_ceiling,
    "Sinh": partial(_lower_hyperbolic_function, sign=-1),
    "Cosh": partial(_lower_hyperbolic_function, sign=1),
    "Elu": lambda call: _add_exponential_unit(call, 1, call.get_attribute("alpha", 1.0)),
    "Selu": _lower_selu,
    "Celu": _lower_celu,
}

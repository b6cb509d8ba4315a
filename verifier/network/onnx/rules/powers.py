"""Powers and quotients, as squares, products, roots and reciprocals."""

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.network.builder import Builder
from verifier.network.nonlinear_operators import EXP, LINEAR, LOG, RECIPROCAL, RSQRT, SQRT
from verifier.network.onnx.rules.call import Call, Rule
from verifier.numerics.function_errors import POWER_ROUNDOFFS
from verifier.numerics.rounding import HALF

_MAX_MULTIPLIED_EXPONENT = 2**16


def _lower_power(call: Call) -> Ints:
    builder = call.builder
    with builder.use_exact_rows():
        if not call.is_symbolic(1):
            result = _add_constant_power(builder, call.read_operand(0), call.get_exact_floats(1))
        elif call.is_symbolic(0):
            logarithm = builder.apply_function(LOG, call.read_operand(0))
            result = builder.apply_function(EXP, builder.multiply(logarithm, call.read_operand(1)))
        elif ((base := call.get_exact_floats(0)) > 0).all():
            result = builder.combine([call.read_operand(1)], [np.log(base)], kind=EXP)
        else:
            raise ValueError(f"a variable exponent needs a positive base, not {base.min()}")
    return builder.add_rounding(result, POWER_ROUNDOFFS * call.roundoff)


def _add_constant_power(builder: Builder, base: Ints, exponents: Floats) -> Ints:
    builder.reserve(np.broadcast(base, exponents).size, 0)
    base, exponents = np.broadcast_arrays(base, exponents)
    result = np.empty(base.shape, np.int64)
    is_multiplied = (exponents % 0.5 == 0) & (np.abs(exponents) <= _MAX_MULTIPLIED_EXPONENT)
    for exponent in np.unique(exponents[is_multiplied]).tolist():
        is_selected = exponents == exponent
        result[is_selected] = _add_half_integer_power(builder, base[is_selected], exponent)
    if not is_multiplied.all():
        logarithm = builder.apply_function(LOG, base[~is_multiplied])
        result[~is_multiplied] = builder.combine([logarithm], [exponents[~is_multiplied]], kind=EXP)
    return result


def _add_half_integer_power(builder: Builder, base: Ints, exponent: float) -> Ints:
    if exponent == 0:
        return builder.add_constants(np.ones(base.shape))
    if exponent % 1:
        root = builder.apply_function(SQRT if exponent > 0 else RSQRT, base)
        return _add_integer_power(builder, root, int(2 * abs(exponent)))
    if exponent < 0:
        base = builder.apply_function(RECIPROCAL, base)
    return _add_integer_power(builder, base, int(abs(exponent)))


def _add_integer_power(builder: Builder, base: Ints, exponent: int) -> Ints:
    """Add base^exponent for `exponent` >= 1, by repeated squaring."""
    if exponent == 1:
        return base
    root = _add_integer_power(builder, base, exponent // 2)
    square = builder.multiply(root, root)
    return builder.multiply(square, base) if exponent % 2 else square


def _add_reciprocal(call: Call, index: int) -> tuple[Ints, float]:
    """Add 1 / input `index`, and return the relative error of a quotient that uses it.

    The reciprocal of a root is one function of the radicand, and has the root's error too.
    """
    builder = call.builder
    divisor = call.get_variables(index)
    error = POWER_ROUNDOFFS * call.roundoff
    layer = builder.get_layer(int(divisor.min(initial=builder.size - 1)))
    if layer.operator_name in ("Sqrt", "ReduceL2") and call.roundoff != HALF:
        roots = builder.find_argument(divisor, LINEAR)
        if roots is not None and (radicands := builder.find_argument(roots, SQRT)) is not None:
            root_error = POWER_ROUNDOFFS * float(layer.rounding["roundoff"][0])
            return builder.apply_function(RSQRT, radicands), error + root_error
    return builder.apply_function(RECIPROCAL, call.read_operand(index)), error


def lower_quotient(call: Call) -> Ints:
    """Lower a Div whose divisor is a variable."""
    builder = call.builder
    reciprocal, error = _add_reciprocal(call, 1)
    with builder.use_exact_rows():
        if call.is_symbolic(0):
            quotient = builder.multiply(call.read_operand(0), reciprocal)
        else:
            quotient = builder.combine([reciprocal], [call.get_floats(0)])
    return builder.add_rounding(quotient, error)


RULES: dict[str, Rule] = {
    "Pow": _lower_power,
    "Reciprocal": lambda call: call.builder.add_rounding(*_add_reciprocal(call, 0)),
}

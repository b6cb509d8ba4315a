"""Reductions that are not affine: norms, products and the logarithm of a sum."""

from verifier.arrays import Ints
from verifier.network.nonlinear_operators import LOG, RELU, SQRT
from verifier.network.onnx.rules.arithmetic import arrange_reduced_terms
from verifier.network.onnx.rules.call import Call, Rule
from verifier.network.onnx.rules.products import add_product_sum, reduce_product
from verifier.numerics.function_errors import FUNCTION_ROUNDOFFS, POWER_ROUNDOFFS


def _read_terms(call: Call) -> Ints:
    return arrange_reduced_terms(call, call.read_operand(0))


def _lower_absolute_sum(call: Call) -> Ints:
    builder = call.builder
    terms = _read_terms(call)
    with builder.use_exact_rows():
        magnitudes = builder.combine([builder.apply_function(RELU, terms), terms], [2, -1])
    return builder.add_weighted_sum(builder.mark_non_negative(magnitudes), 1)


def _lower_square_sum(call: Call) -> Ints:
    terms = _read_terms(call)
    return add_product_sum(call.builder, call.builder.multiply(terms, terms))


def _lower_euclidean_norm(call: Call) -> Ints:
    norm = call.builder.apply_function(SQRT, _lower_square_sum(call))
    return call.builder.add_rounding(norm, POWER_ROUNDOFFS * call.roundoff)


def _lower_log_sum(call: Call) -> Ints:
    builder = call.builder
    logarithm = builder.apply_function(LOG, builder.add_weighted_sum(_read_terms(call), 1))
    return builder.add_rounding(logarithm, FUNCTION_ROUNDOFFS * call.roundoff)


RULES: dict[str, Rule] = {
    "ReduceL1": _lower_absolute_sum,
    "ReduceL2": _lower_euclidean_norm,
    "ReduceSumSquare": _lower_square_sum,
    "ReduceLogSum": _lower_log_sum,
    "ReduceProd": lambda call: reduce_product(call, _read_terms(call)),
}

"""Products of activations: element-wise, of matrices, and along axes."""

import numpy as np

from verifier.arrays import Array, Ints
from verifier.network.builder import Builder
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.nonlinear_operators import RELU
from verifier.network.onnx.rules.call import Call

_MAX_FUSED_SCALE = 1e30  # a fused product's scale is a float32


def read_factors(call: Call) -> tuple[Ints, Ints]:
    """Return the first two inputs. Equal factors stay equal, so that their product is a square."""
    first = call.read_operand(0)
    if np.array_equal(call.get_variables(0), call.get_variables(1)):
        return first, first
    return first, call.read_operand(1)


def lower_product(call: Call) -> Ints:
    """Lower a Mul of two variables."""
    return call.builder.add_rounding(call.builder.multiply(*read_factors(call)))


def lower_parametric_relu(call: Call) -> Ints:
    """Lower a PRelu whose slope is a variable: relu(x) - slope relu(-x)."""
    builder = call.builder
    x = (
        call.read_operand(0)
        if call.is_symbolic(0)
        else builder.add_constants(call.get_exact_floats(0))
    )
    with builder.use_exact_rows():
        negative_part = builder.combine([x], [-1], kind=RELU)
        product = builder.multiply(negative_part, call.read_operand(1))
        result = builder.combine([builder.apply_function(RELU, x), product], [1, -1])
    return builder.add_rounding(result)


def add_product_sum(
    builder: Builder, products: Ints, weight: float = 1.0, bias: Array | float = 0.0
) -> Ints:
    """Add the runtime's `weight` * sum of the exact `products` over the last axis + `bias`."""
    if products.shape[-1] == 1:  # a sum of one term may be a copy, which has no rounding error
        products = builder.add_rounding(products)
    return builder.add_weighted_sum(products, weight, bias)


def add_bilinear_product(
    call: Call, left: Ints, right: Ints, scale: float, bias: Array | float, shape: tuple[int, ...]
) -> Ints:
    """Add scale * left @ right + bias, for matrices of variables or for batches of them."""
    builder = call.builder
    products = builder.multiply(left[..., :, None, :], np.swapaxes(right, -1, -2)[..., None, :, :])
    products = products.reshape(*shape, left.shape[-1])
    # The runtime may apply the factors' own scales after the sum, which then has another range.
    factor_scale = builder.find_scale(call.get_variables(0)) * builder.find_scale(
        call.get_variables(1)
    )
    if factor_scale == 1 and scale == 1:
        return add_product_sum(builder, products, 1, bias)
    if not 1 / _MAX_FUSED_SCALE < factor_scale < _MAX_FUSED_SCALE:
        return builder.add_rounding(add_product_sum(builder, products, scale, bias), 0, np.inf)
    factor_scale = 2.0 ** np.floor(np.log2(factor_scale))  # so that dividing by it is exact
    unscaled = add_product_sum(builder, products, 1 / factor_scale)
    return builder.combine([unscaled], [factor_scale * scale], bias)


def reduce_product(call: Call, factors: Ints) -> Ints:
    """Add the product over the last axis of `factors`, which the runtime forms in any order."""
    builder = call.builder
    count = factors.shape[-1]
    if count == 0:
        return builder.add_constants(np.ones(factors.shape[:-1]))
    result = _multiply_pairwise(builder, factors)
    relative_error = np.expm1(min(count * call.roundoff, 100))
    if count <= 2:
        return builder.add_rounding(result, relative_error)
    # The product of max(|x|, 1) bounds each partial product, and what multiplies its underflow.
    with builder.use_exact_rows():
        excesses = [builder.combine([factors], [sign], -1, RELU) for sign in (1, -1)]
        limit = _multiply_pairwise(builder, builder.combine(excesses, [1, 1], 1))
    underflow = count * FLOAT_TYPES[call.roundoff].underflow * (1 + relative_error)
    limit = builder.add_rounding(limit, relative_error)
    return builder.add_rounding(result, relative_error, operand=limit, operand_error=underflow)


def _multiply_pairwise(builder: Builder, factors: Ints) -> Ints:
    while (width := factors.shape[-1]) > 1:
        products = builder.multiply(factors[..., : width - 1 : 2], factors[..., 1::2])
        factors = np.concatenate([products, factors[..., width - width % 2 :]], axis=-1)
    return factors[..., 0]

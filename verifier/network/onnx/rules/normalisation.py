"""Normalisations whose statistics depend on the input.

The exact value is y = d r, with d = x - m and r = 1 / sqrt(V + epsilon), for the mean m and the
variance V. It is clipped to its known range, and the runtime's errors are added after that.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from verifier.arrays import Ints
from verifier.network.builder import Builder, LayerSource
from verifier.network.float_types import FLOAT_TYPES, ROUNDOFF
from verifier.network.nonlinear_operators import RECIPROCAL, RELU, RSQRT, SQRT, SQUARE
from verifier.network.onnx.rules.call import Call, Rule
from verifier.numerics.layer_errors import (
    FUSED_EPSILON,
    MAX_VARIANCE_RATE,
    NormalisationErrors,
    bound_normalisation_errors,
)
from verifier.numerics.rounding import FORMULA_ERROR, HALF, SINGLE


class _Kernel(NamedTuple):
    """How the runtime may compute a normalisation."""

    roundoff: float  # of the statistics and the other intermediate values
    epsilon: float = 0.0
    epsilon_error: float = 0.0  # the runtime's epsilon is within this distance, and not negative
    is_centred: bool = True
    is_one_pass: bool = False  # whether the variance may be E[x^2] - E[x]^2, or Welford's


def _get_kernel(call: Call, **options: bool) -> _Kernel:
    """A single kernel computes float16 statistics in float32."""
    return _Kernel(min(call.roundoff, SINGLE), call.get_attribute("epsilon", 1e-5), **options)


def _normalise_axes(call: Call, x: Ints, axes: list[int], kernel: _Kernel) -> Ints:
    """Add the runtime's normalised values of `x` over `axes`, in the type of the node."""
    builder = call.builder
    if not kernel.epsilon >= 0:
        raise ValueError(f"epsilon must be at least 0, not {kernel.epsilon}")
    last_axes = range(-len(axes), 0)
    moved = np.moveaxis(x, axes, last_axes)
    length = math.prod(x.shape[axis] for axis in axes)
    errors = bound_normalisation_errors(length, kernel.roundoff, kernel.is_one_pass)
    source = LayerSource(call.node.op_type, roundoff=kernel.roundoff, is_exact=True)
    with builder.use_source(source):
        values = _add_normalised(builder, moved.reshape(-1, length), kernel, errors)
    result = builder.add_rounding(values, errors.relative + 2 * call.roundoff)
    return np.moveaxis(result.reshape(moved.shape), last_axes, axes)


def _add_normalised(
    builder: Builder, x: Ints, kernel: _Kernel, errors: NormalisationErrors
) -> Ints:
    """Normalise each row of `x`. The result has every error but `errors.relative`."""
    length = x.shape[1]
    if not kernel.is_centred:
        inverse = _add_inverse_deviation(builder, x, kernel)
        return _restore_range(builder, builder.multiply(x, inverse), math.sqrt(length))
    mean = builder.add_weighted_sum(x, 1 / length)[:, None]
    centred = builder.combine([x, mean], [1, -1])
    inverse = _add_inverse_deviation(builder, centred, kernel)
    values = _restore_range(builder, builder.multiply(centred, inverse), math.sqrt(length - 1))
    ratio = builder.multiply(mean, inverse)
    square = builder.combine([ratio], [1], kind=SQUARE)
    # This root is 1 over the reals. It leaves its domain where the variance may be off by more than
    # the error model allows, as the runtime may then take the root of a negative number.
    guard_noise = _add_noise(builder, [square], [errors.mean_square_rate / MAX_VARIANCE_RATE], 1)
    guard = builder.combine(guard_noise, [1, -1], 1, SQRT)
    weights = [errors.linear, errors.linear, errors.quadratic]
    noise = _add_noise(builder, [guard, ratio, square], weights, length)
    return builder.combine([values, *noise], [1, 1, -1])


def _add_noise(
    builder: Builder, terms: list[Ints], weights: list[float], copy_count: int
) -> list[Ints]:
    """Add two sums that are equal over the reals, and differ by up to sum(|weight term|) otherwise.

    `terms` are columns. The first sum has `copy_count` columns, whose errors are independent.
    """
    exact = builder.combine(terms, weights)
    noisy = builder.combine(terms, weights, np.zeros(copy_count))
    builder.get_rounding(builder.layer_count - 1)["rate"] = 1
    return [noisy, exact]


def _add_inverse_deviation(builder: Builder, terms: Ints, kernel: _Kernel) -> Ints:
    """Add 1 / sqrt(mean(terms^2) + epsilon), as a column. Roundings detect an overflow."""
    length = terms.shape[1]
    squares = builder.combine([terms], [1], kind=SQUARE)
    if kernel.roundoff == HALF:  # each square is stored, and the sum is not
        total = builder.add_weighted_sum(builder.add_rounding(squares), 1)
    else:
        total = builder.add_rounding(builder.add_weighted_sum(squares, 1))
    variance = builder.combine([total], [1 / length], kind=RELU)
    inverse = builder.combine([variance], [1], kernel.epsilon, RSQRT)
    # An underflow is an error of epsilon. If that may make it negative, the variance must be large
    # enough for the underflow to count as one more rounding.
    underflow = 2 * FLOAT_TYPES[kernel.roundoff].underflow
    underflow /= 1 if kernel.epsilon >= underflow else kernel.roundoff
    builder.get_rounding(builder.layer_count - 1)["base"] = underflow + kernel.epsilon_error
    return inverse[:, None]


def _restore_range(builder: Builder, values: Ints, limit: float) -> Ints:
    """Return equal variables whose bounds respect the known |values| <= `limit`."""
    limit *= 1 + FORMULA_ERROR
    distance = builder.combine([values], [1], limit, RELU)
    headroom = builder.combine([distance], [-1], 2 * limit, RELU)
    return builder.combine([headroom], [-1], limit)


def _apply_scale_and_bias(call: Call, values: Ints, shape: tuple[int, ...] | None = None) -> Ints:
    """Apply inputs 1 and 2, which are reshaped to `shape` if that is given."""
    builder = call.builder

    def get_parameter(index: int, default: float) -> tuple[Any, bool]:
        if not call.has_input(index):
            return default, False
        is_symbolic = call.is_symbolic(index)
        array = call.read_operand(index) if is_symbolic else call.get_floats(index)
        return array if shape is None else array.reshape(shape), is_symbolic

    scale, is_scale_symbolic = get_parameter(1, 1.0)
    bias, is_bias_symbolic = get_parameter(2, 0.0)
    if is_scale_symbolic:
        values = builder.add_rounding(builder.multiply(values, scale))
        scale = 1.0
    if is_bias_symbolic:
        return builder.combine([values, bias], [scale, 1])
    return builder.combine([values], [scale], bias)


def _lower_layer_normalisation(call: Call) -> Ints:
    is_centred = call.node.op_type == "LayerNormalization"
    x = call.read_operand(0)
    if call.get_attribute("is_decomposed"):
        return _lower_decomposed(call, x, is_centred)
    axes = list(range(x.ndim)[call.get_attribute("axis", -1) :])
    kernel = _get_kernel(call, is_centred=is_centred, is_one_pass=is_centred)
    return _apply_scale_and_bias(call, _normalise_axes(call, x, axes, kernel))


def _lower_decomposed(call: Call, x: Ints, is_centred: bool) -> Ints:
    """Lower a node from normalisation_patterns.py."""
    axes, mean_axes = (
        _get_reduced_axes(call, prefix, index, x.ndim)
        for prefix, index in (("variance", 5), ("mean", 6))
    )
    epsilons = call.get_floats(3)
    is_standard = (
        axes == mean_axes
        and epsilons.size == 1
        and epsilons.ndim <= x.ndim
        and call.get_floats(4, 2).ravel().tolist() == [2]
        and set(call.get_attribute("cast_types", [])) <= {call.output_type}
    )
    if not (axes and is_standard):
        raise ValueError(
            "onnxruntime may fuse it into a normalisation that computes other values; that needs "
            "one type, one epsilon, an exponent of 2, and means over equal axes with keepdims=1"
        )
    epsilon = float(epsilons.item())
    epsilon_error = 0.0 if np.float32(epsilon) else epsilon  # the optimiser removes such an Add
    if call.get_attribute("may_replace_epsilon"):
        epsilon_error = abs(epsilon - float(np.float32(FUSED_EPSILON)))
    kernel = _Kernel(call.roundoff, epsilon, epsilon_error, is_centred, is_one_pass=is_centred)
    return _normalise_axes(call, x, axes, kernel)


def _get_reduced_axes(call: Call, prefix: str, input_index: int, rank: int) -> list[int]:
    """Return the axes of a ReduceMean in the pattern, or none if it drops them."""
    listed = call.get_constant(input_index, call.get_attribute(f"{prefix}_axes", []))
    if not call.get_attribute(f"{prefix}_keepdims", 1):
        return []
    if not listed.size and not call.get_attribute(f"{prefix}_noop_with_empty_axes"):
        return list(range(rank))
    return sorted({axis % rank for axis in listed.ravel().tolist()})


def _get_channel_shape(rank: int) -> tuple[int, ...]:
    return (-1,) + (1,) * (rank - 2)


def _lower_instance_normalisation(call: Call) -> Ints:
    x = call.read_operand(0)
    values = _normalise_axes(call, x, list(range(2, x.ndim)), _get_kernel(call))
    return _apply_scale_and_bias(call, values, _get_channel_shape(x.ndim))


def _lower_group_normalisation(call: Call) -> Ints:
    """The runtime expands ONNX's function, which computes E[x^2] - E[x]^2 in the stash type."""
    x = call.read_operand(0)
    has_channel_parameters = call.opset >= 21
    stash_type = TensorProto.FLOAT if has_channel_parameters else call.output_type
    roundoff = ROUNDOFF.get(call.get_attribute("stash_type", stash_type), HALF)
    if roundoff == HALF:
        raise ValueError("its statistics must be float32 or float64; use opset 21 and stash_type=1")
    grouped = x.reshape(len(x), call.get_attribute("num_groups"), -1)
    with call.builder.use_source(LayerSource(call.node.op_type, roundoff=roundoff)):
        grouped = call.builder.add_rounding(grouped) if roundoff > call.roundoff else grouped
    kernel = _get_kernel(call, is_one_pass=True)._replace(roundoff=roundoff)
    values = _normalise_axes(call, grouped, [2], kernel)
    if has_channel_parameters:
        return _apply_scale_and_bias(call, values.reshape(x.shape), _get_channel_shape(x.ndim))
    return _apply_scale_and_bias(call, values, (-1, 1)).reshape(x.shape)


def _lower_mean_variance_normalisation(call: Call) -> Ints:
    """The kernel, which is float32, has no epsilon. ONNX's function adds 1e-9 to the deviation."""
    if call.opset < 9 or call.output_type != TensorProto.FLOAT:
        raise ValueError("it is supported only in float32, from opset 9")
    x = call.read_operand(0)
    listed = call.get_attribute("axes", [0, 2, 3])
    axes = sorted({axis % x.ndim for axis in listed if -x.ndim <= axis < x.ndim})
    return _normalise_axes(call, x, axes, _Kernel(SINGLE))


def _lower_lp_normalisation(call: Call) -> Ints:
    builder = call.builder
    axis = call.get_attribute("axis", -1)
    x = np.moveaxis(call.read_operand(0), axis, -1)
    length = x.shape[-1]
    rows = x.reshape(-1, length)
    kernel = _Kernel(min(call.roundoff, SINGLE))
    with builder.use_source(
        LayerSource(call.node.op_type, roundoff=kernel.roundoff, is_exact=True)
    ):
        match call.get_attribute("p", 2):
            case 1:
                parts = [builder.combine([rows], [sign], kind=RELU) for sign in (1, -1)]
                norm = builder.add_rounding(builder.add_weighted_sum(np.hstack(parts), 1))
                inverse = builder.combine([norm[:, None]], [1], kind=RECIPROCAL)
            case 2:
                inverse = _add_inverse_deviation(builder, rows, kernel)
                inverse = builder.combine([inverse], [1 / math.sqrt(length)])
            case order:
                raise ValueError(f"p must be 1 or 2, not {order}")
        values = _restore_range(builder, builder.multiply(rows, inverse), 1)
    errors = bound_normalisation_errors(2 * length, kernel.roundoff, is_one_pass=False)
    result = builder.add_rounding(values, errors.relative + 2 * call.roundoff)
    return np.moveaxis(result.reshape(x.shape), -1, axis)


RULES: dict[str, Rule] = {
    "LayerNormalization": _lower_layer_normalisation,
    "RMSNormalization": _lower_layer_normalisation,
    "GroupNormalization": _lower_group_normalisation,
    "InstanceNormalization": _lower_instance_normalisation,
    "MeanVarianceNormalization": _lower_mean_variance_normalisation,
    "LpNormalization": _lower_lp_normalisation,
}

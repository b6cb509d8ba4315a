"""Affine operators."""

import math
from functools import partial

import numpy as np

from verifier.arrays import Array, Ints
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.onnx.rules.call import Call, Rule, SymbolicTensor, Value
from verifier.network.onnx.rules.classifiers import add_max_probability
from verifier.network.onnx.rules.powers import lower_quotient
from verifier.network.onnx.rules.products import add_bilinear_product, lower_product, read_factors
from verifier.network.onnx.rules.softmax import add_rounded_log_sum_exp
from verifier.numerics.runtime_errors import NORMALISATION_ERROR_FACTOR, NORMALISATION_ROUNDINGS

_MAX_TOP_K = 16  # each of the k largest values needs its own tree of maxima


def _lower_weighted_sum(call: Call, weights: list[float]) -> Ints:
    terms, term_weights = [], []
    bias: Array | float = 0.0
    for index, weight in enumerate(weights):
        if call.is_symbolic(index):
            terms.append(call.get_variables(index))
            term_weights.append(weight)
        else:
            bias = bias + weight * call.get_floats(index)
    return call.builder.combine(terms, term_weights, bias)


def _lower_subtraction(call: Call) -> Ints:
    if call.is_decision(1) and not call.is_symbolic(0) and (call.get_floats(0) == 1).all():
        decisions, _ = np.broadcast_arrays(call.get_variables(1), call.get_floats(0))
        return call.builder.negate_decisions(decisions)
    return _lower_weighted_sum(call, [1, -1])


def _lower_multiplication(call: Call) -> Ints:
    for mask_index, other_index in ((0, 1), (1, 0)):
        if call.is_decision(mask_index) and call.is_symbolic(other_index):
            factors = call.get_variables(mask_index), call.get_variables(other_index)
            return call.builder.select(*factors, call.builder.get_truth_constants(False))
    if call.is_symbolic(0) and call.is_symbolic(1):
        return lower_product(call)
    if call.is_symbolic(0):
        return call.builder.combine([call.get_variables(0)], [call.get_floats(1)])
    return call.builder.combine([call.get_variables(1)], [call.get_floats(0)])


def _lower_division(call: Call) -> Ints:
    if call.is_symbolic(1):
        return lower_quotient(call)
    return call.builder.combine([call.get_variables(0)], [1 / call.get_floats(1)])


def _get_factors(call: Call) -> tuple[Array, Array]:
    if call.is_symbolic(0) and call.is_symbolic(1):
        return read_factors(call)
    if call.is_symbolic(0):
        return call.get_variables(0), call.get_constant(1)
    return call.get_constant(0), call.get_variables(1)


def _add_matrix_product(
    call: Call, left: Array, right: Array, scale: float, bias: Array | float
) -> Ints:
    """Add scale * left @ right + bias, where one factor or both hold variables."""
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), *left.shape[-2:-1])
    if right.ndim == 1:
        right = right[:, None]
    else:
        shape += right.shape[-1:]
    left = np.atleast_2d(left)
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"factors of shapes {left.shape} and {right.shape} cannot be multiplied")
    builder = call.builder
    if call.is_symbolic(0) and call.is_symbolic(1):
        return add_bilinear_product(call, left, right, scale, bias, shape)
    if call.is_symbolic(0) and math.prod(right.shape[:-2]) == 1:
        matrix = right.reshape(right.shape[-2:]).T
        operands = left.reshape(math.prod(left.shape[:-1]), left.shape[-1], 1)
        return builder.add_matrix_product(matrix, operands, scale, bias, shape)
    if not call.is_symbolic(0) and math.prod(left.shape[:-2]) == 1:
        operands = right.reshape(math.prod(right.shape[:-2]), *right.shape[-2:])
        matrix = left.reshape(left.shape[-2:])
        return builder.add_matrix_product(matrix, operands, scale, bias, shape)
    # The constant is a batch of different matrices.
    rows = left[..., :, None, :]
    columns = np.swapaxes(right, -1, -2)[..., None, :, :]
    terms, weights = (rows, columns) if call.is_symbolic(0) else (columns, rows)
    return builder.add_weighted_sum(terms, weights.astype(np.float64) * scale, bias).reshape(shape)


def _lower_matmul(call: Call) -> Ints:
    return _add_matrix_product(call, *_get_factors(call), scale=1, bias=0)


def _lower_gemm(call: Call) -> Ints:
    left, right = _get_factors(call)
    left = left.T if call.get_attribute("transA") else left
    right = right.T if call.get_attribute("transB") else right
    alpha = call.get_attribute("alpha", 1.0)
    beta = call.get_attribute("beta", 1.0)
    if call.has_input(2) and call.is_symbolic(2):
        product = _add_matrix_product(call, left, right, alpha, 0)
        return call.builder.combine([product, call.get_variables(2)], [1, beta])
    return _add_matrix_product(call, left, right, alpha, beta * call.get_floats(2, 0))


def _lower_batch_normalisation(call: Call) -> Ints:
    if call.get_attribute("training_mode"):
        raise ValueError("it is in training mode; export the model for inference")
    x = call.get_variables(0)
    parameters = [call.get_floats(index) for index in (1, 2, 3, 4)]
    scale, bias, mean, variance = (
        values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim)) for values in parameters
    )
    epsilon = call.get_attribute("epsilon", 1e-5)
    factor = scale / np.sqrt(variance + epsilon)
    centred = call.builder.combine([x], [1], -mean)
    result = call.builder.combine([centred], [factor], bias)
    # The runtime computes the factor in the model's type, where it may underflow or overflow.
    cast = np.dtype(FLOAT_TYPES[call.roundoff].name).type
    rounded = cast(scale) / np.sqrt(cast(variance) + cast(epsilon))
    error = np.where(rounded == factor, 0, np.nan_to_num(np.abs(rounded / factor - 1), nan=np.inf))
    is_covered = error <= NORMALISATION_ROUNDINGS * call.roundoff
    excess = np.where(is_covered, 0, error * NORMALISATION_ERROR_FACTOR)
    rounding = call.builder.get_rounding(call.builder.layer_count - 1)
    rounding["rate"] = np.broadcast_to(excess, result.shape).ravel()
    return result


def _lower_scaler(call: Call) -> Ints:
    offset = np.array(call.get_attribute("offset", 0))
    centred = call.builder.combine([call.get_variables(0)], [1], -offset)
    return call.builder.combine([centred], [np.array(call.get_attribute("scale", 1))])


def _list_reduced_axes(call: Call) -> list[int]:
    return list(call.get_constant(1, call.get_attribute("axes", [])).ravel().tolist())


def _reduces_no_axis(call: Call) -> bool:
    return not _list_reduced_axes(call) and bool(call.get_attribute("noop_with_empty_axes"))


def arrange_reduced_terms(call: Call, x: Ints) -> Ints:
    """Return `x` in the shape of the reduction's output, with a last axis for the terms."""
    if _reduces_no_axis(call):
        return x[..., None]
    listed_axes = _list_reduced_axes(call)
    axes = sorted(axis % x.ndim for axis in listed_axes or range(x.ndim))
    kept_shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    terms = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept_shape, -1)
    return np.expand_dims(terms, tuple(axes)) if call.get_attribute("keepdims", 1) else terms


def _lower_reduction(call: Call, reduction: str) -> Ints:
    if _reduces_no_axis(call):
        return call.get_variables(0)
    terms = arrange_reduced_terms(call, call.get_variables(0))
    if reduction == "max" and call.reads_placeholders(0):
        return add_max_probability(call, terms)
    if reduction == "logsumexp":
        return add_rounded_log_sum_exp(call.builder, terms, call.roundoff)
    if reduction in ("max", "min"):
        return call.builder.reduce_maximum(terms, 1 if reduction == "max" else -1)
    weight = 1 / terms.shape[-1] if reduction == "mean" else 1.0
    return call.builder.add_weighted_sum(terms, weight)


def _lower_top_k(call: Call) -> list[Value]:
    """Each tree of pairwise maxima gives one value. The next tree reads the pairs' minima."""
    axis = call.get_attribute("axis", -1)
    sign = 1 if call.get_attribute("largest", 1) else -1
    k = int(call.get_constant(1, call.get_attribute("k")).item())
    if not 0 < k <= _MAX_TOP_K or (k > 1 and not call.get_attribute("sorted", 1)):
        raise ValueError(f"only the top 1 to {_MAX_TOP_K} values, sorted, are supported (k={k})")
    builder = call.builder
    terms = np.moveaxis(call.get_variables(0), axis, -1)
    if call.reads_placeholders(0):
        if k > 1 or sign < 0:
            raise ValueError("after a Softmax, only the largest probability is supported")
        return [SymbolicTensor(np.expand_dims(add_max_probability(call, terms), axis))]
    results = []
    for _ in range(k - 1):
        minima = [terms[..., :0]]
        while (width := terms.shape[-1]) > 1:
            left = terms[..., : width - 1 : 2]
            right = terms[..., 1::2]
            maxima = builder.maximum(left, right, sign)
            minima.append(builder.combine([left, right, maxima], [1, 1, -1]))
            terms = np.concatenate([maxima, terms[..., width - width % 2 :]], axis=-1)
        results.append(terms[..., 0])
        terms = np.concatenate(minima, axis=-1)
    results.append(builder.reduce_maximum(terms, sign))
    return [SymbolicTensor(np.stack(results, axis))]


RULES: dict[str, Rule] = {
    "Add": partial(_lower_weighted_sum, weights=[1, 1]),
    "Sub": _lower_subtraction,
    "Neg": partial(_lower_weighted_sum, weights=[-1]),
    "Sum": lambda call: _lower_weighted_sum(call, [1.0] * len(call.inputs)),
    "Mean": lambda call: _lower_weighted_sum(call, [1 / len(call.inputs)] * len(call.inputs)),
    "Mul": _lower_multiplication,
    "Div": _lower_division,
    "MatMul": _lower_matmul,
    "Gemm": _lower_gemm,
    "BatchNormalization": _lower_batch_normalisation,
    "Scaler": _lower_scaler,
    "ReduceSum": partial(_lower_reduction, reduction="sum"),
    "ReduceMean": partial(_lower_reduction, reduction="mean"),
    "ReduceMax": partial(_lower_reduction, reduction="max"),
    "ReduceMin": partial(_lower_reduction, reduction="min"),
    "ReduceLogSumExp": partial(_lower_reduction, reduction="logsumexp"),
    "TopK": _lower_top_k,
}

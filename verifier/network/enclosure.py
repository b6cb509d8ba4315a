"""Bounds on how far onnxruntime's floating-point values can be from the real ones, row by row.

A sum of n products, in any order and with or without fused multiply-adds, has an error of at most
gamma(n) = exp(n u) - 1 of the sum of its terms' magnitudes, where u is the unit roundoff
(Higham, Accuracy and Stability of Numerical Algorithms, 2002, section 3.1).
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats, Ints
from verifier.network.affine_operators import Entries
from verifier.network.float_types import CAST, EXACT, FLOAT_TYPES, MATRIX_PRODUCT
from verifier.network.graph import LINEAR, Network, TensorLayer
from verifier.network.nonlinear_operators import OPERATORS, ActivationError, is_smooth
from verifier.numerics.jit import inner, kernel
from verifier.numerics.rounding import HALF, SINGLE
from verifier.numerics.runtime_errors import (
    ACTIVATION_ROUNDOFFS,
    COVERED_FOLDS,
    GAMMA_FACTOR,
    MAX_FUSED_LENGTH,
    MAX_SUM_ROUNDOFF,
    OPERAND_ERROR_FACTOR,
    STORED_ROUNDINGS,
)

_MAX_EXACT_BOUND = 1e300  # an exact row cannot overflow, but its bounds must be finite


class Enclosure(NamedTuple):
    """For the runtime's pre-activations z and values v, with one entry for each variable:

    |z - weights @ v - bias| <= base + rate * |weights| @ |v| + operand_rate * max |v[j]|,

    where j runs over the row's entries. That holds while every |z| is below its `max_bound`.
    """

    base: Floats
    rate: Floats
    operand_rate: Floats
    activation_error: Floats  # a bound of |v - f(z)|, read only where f is smooth
    max_bound: Floats


def compute_enclosure(network: Network) -> Enclosure:
    weights = network.weights
    return _enclose_rows(network, weights.indptr, weights.indices, weights.data, network.rounding)


def estimate_enclosure(network: Network) -> Enclosure:
    """Approximate `compute_enclosure` in time proportional to the model's size. Not for proofs.

    `rate` applies to the sum of the terms' magnitudes, before equal operands are merged.
    """
    rounding = network.concatenate_rounding()
    entries = []
    for start, layer in zip(network.starts.tolist(), network.tensor_layers, strict=False):
        fan_in = layer.affine.fan_in
        is_product = layer.rounding["model"][0] == MATRIX_PRODUCT
        if (
            layer.operands.size
            and layer.affine.weights.size
            and (is_product or fan_in > MAX_FUSED_LENGTH)
        ):
            entries.append(_summarise_rows(layer))
            rounding["merged_count"][start : start + layer.size] += max(fan_in - 2, 1)
        else:
            entries.append(layer.list_entries())
    lengths, indices, data = map(np.concatenate, zip(*entries, strict=True))
    indptr = np.r_[0, np.cumsum(lengths)].astype(np.int32)
    return _enclose_rows(network, indptr, indices, data, rounding)


def _summarise_rows(layer: TensorLayer) -> Entries:
    """Represent each row by two entries, with the layer's first operand and largest weight."""
    weights = layer.affine.weights
    return Entries(
        lengths=np.full(layer.size, 2),
        indices=np.full(2 * layer.size, layer.operands.min()),
        data=np.full(2 * layer.size, max(weights.max(), -weights.min())),
    )


def _enclose_rows(
    network: Network, indptr: Ints, indices: Ints, data: Floats, declared: Array
) -> Enclosure:
    roundoff = declared["roundoff"].copy()
    model = declared["model"].copy()
    roundoffs = sorted(FLOAT_TYPES)
    limits = np.array([FLOAT_TYPES[key][1:] for key in roundoffs])
    type_indices = np.searchsorted(roundoffs, roundoff)
    underflow, min_normal, max_finite, max_bound = limits.T.take(type_indices, axis=1)
    merged_count = declared["merged_count"].copy()
    rows = indptr, indices, data, network.bias, network.kind, model, merged_count
    term_count, bias_count = _count_roundings(*rows, roundoff)
    fold_count, fold_error, scale_range = _bound_folding(*rows, min_normal, max_finite)
    sum_roundoff = np.minimum(roundoff, MAX_SUM_ROUNDOFF)
    stored_error = roundoff * (STORED_ROUNDINGS * (roundoff > sum_roundoff) + fold_count)

    def compute_gamma(count: Floats) -> Floats:
        exponent = np.where(model == CAST, roundoff, count * sum_roundoff + stored_error)
        return np.asarray(np.expm1((count > 0) * exponent) * GAMMA_FACTOR)

    base = compute_gamma(bias_count) * np.abs(network.bias)
    base += 2 * term_count * underflow * scale_range[1]
    is_exact = (model == EXACT) | (term_count == 0)
    is_exact[: network.input_count] = False
    rate = compute_gamma(term_count) + declared["rate"]
    operand_rate = fold_error * underflow + rate * declared["cancelled_weight"]
    enclosure = Enclosure(
        base=base + declared["base"],
        rate=rate,
        operand_rate=operand_rate + declared["operand_rate"],
        activation_error=ACTIVATION_ROUNDOFFS * np.maximum(roundoff, SINGLE),
        max_bound=np.where(is_exact, _MAX_EXACT_BOUND, max_bound * scale_range[0]),
    )
    _set_activation_errors(enclosure, network, roundoff)
    return enclosure


def _set_activation_errors(enclosure: Enclosure, network: Network, roundoff: Floats) -> None:
    """Apply the error model of each smooth layer's operator to `enclosure`, in place."""
    for rows, layer in network.iterate_tensor_layers():
        if not is_smooth(layer.kind):
            continue
        operator = OPERATORS.get(layer.kind)
        runtime_error = (operator and operator.runtime_error) or ActivationError()
        enclosure.activation_error[rows] = runtime_error.bound_absolute_error(roundoff[rows])
        max_bound = enclosure.max_bound[rows]
        for type_roundoff, max_argument in runtime_error.max_arguments:
            np.minimum(
                max_bound, max_argument, out=max_bound, where=roundoff[rows] == type_roundoff
            )


def bound_operand_error(
    operand_rate: Floats, indptr: Ints, indices: Ints, magnitudes: Floats
) -> Floats:
    """Return operand_rate * max |v[j]| for consecutive CSR rows, given `magnitudes` >= |v|."""
    starts = indptr[:-1] - indptr[0]
    operands = np.r_[magnitudes[indices[indptr[0] : indptr[-1]]], 0.0]
    max_magnitudes = np.maximum.reduceat(operands, starts) * (np.diff(indptr) > 0)
    return np.where(operand_rate > 0, operand_rate * max_magnitudes * OPERAND_ERROR_FACTOR, 0.0)


@kernel
def _count_roundings(
    indptr: Array,
    indices: Array,
    data: Array,
    bias: Array,
    kind: Array,
    model: Array,
    merged_count: Array,
    roundoff: Array,
) -> tuple[Array, Array]:
    """Count the roundings that each row's products, and its bias, may go through."""
    term_count, bias_count, fusable_length = np.zeros((3, len(bias)))
    for i in range(len(bias)):
        # The runtime may skip a float16 rounding for one reader of a value and not for another.
        # So in float16 even a maximum is counted.
        if model[i] == EXACT and roundoff[i] < HALF:
            continue
        length = indptr[i + 1] - indptr[i] + merged_count[i]
        fused_length = 0.0
        for entry in range(indptr[i], indptr[i + 1] if length <= MAX_FUSED_LENGTH else 0):
            fused_length = max(fused_length, fusable_length[indices[entry]])
        if kind[i] == LINEAR and model[i] != CAST:
            fusable_length[i] = max(length, fused_length)
        is_copy = length == 1 and abs(data[indptr[i]]) == 1 and bias[i] == 0
        may_round_copy = model[i] == CAST or (model[i] != EXACT and roundoff[i] == HALF)
        if length and (may_round_copy or not is_copy):
            bias_count[i] = length + 1 + STORED_ROUNDINGS + fused_length
            term_count[i] = bias_count[i] - fused_length * (length == 1)
    return term_count, bias_count


@kernel
def _bound_folding(
    indptr: Array,
    indices: Array,
    data: Array,
    bias: Array,
    kind: Array,
    model: Array,
    merged_count: Array,
    min_normal: Array,
    max_finite: Array,
) -> tuple[Array, Array, Array]:
    """Bound the effect of folding a chain of single-term rows into a product's weights.

    Returns for each row:
    - the roundings that a long chain adds;
    - the operand rate, in units of the type's underflow. A weight w s below `min_normal` has an
      error of one unit, which is 1 / s units before the scale s;
    - the minimum and the maximum factor by which the runtime's sum differs from the row's, as a
      scale before a product may be applied after it. The minimum is 0 if a weight may overflow.
    """
    size = len(bias)
    fold_count, fold_error = np.zeros((2, size))
    scale_range = np.ones((2, size))
    product = np.full(size, -1)  # the product that a row is folded into
    depth = np.zeros(size, np.int64)
    scale = np.ones(size)  # of the chain from that product to the row
    shift = bias.copy()  # the folded bias
    is_scale = np.zeros(size, np.bool_)
    weight_range = np.zeros((2, size))
    for i in range(size):
        start = indptr[i]
        stop = indptr[i + 1]
        if kind[i] != LINEAR or model[i] in (EXACT, CAST) or start == stop:
            continue
        source = indices[start]
        if model[i] == MATRIX_PRODUCT:
            product[i] = i
            if is_scale[source]:  # only a scalar is folded, so one operand represents all
                factor = abs(data[indptr[source]])
                scale_range[0, i] = min(factor, 1.0)
                scale_range[1, i] = max(factor, 1.0)
        elif stop - start == 1:
            is_scale[i] = bias[i] == 0 and data[start] != 0
            root = product[source]
            if root < 0:
                continue
            product[i] = root
            depth[i] = depth[source] + 1
            scale[i] = scale[source] * abs(data[start])
            shift[i] += shift[source] * data[start]
            if depth[i] == 1:
                _find_weight_range(data, indptr[root], indptr[root + 1], weight_range, root)
            min_weight = 0.0 if merged_count[root] else weight_range[0, root]
            may_underflow = scale[i] * min_weight < min_normal[i]
            if may_underflow and scale[i] > 0 and abs(data[start]) != 1:
                length = indptr[root + 1] - indptr[root] + merged_count[root]
                fold_error[root] += length / scale[i]
            if max(weight_range[1, root] * scale[i], abs(shift[i])) > 0.99 * max_finite[i]:
                scale_range[0, i] = 0
            if depth[i] > COVERED_FOLDS:
                _count_fold(indptr, indices, i, depth[i], fold_count)
    return fold_count, fold_error, scale_range


@inner
def _count_fold(indptr: Array, indices: Array, row: int, depth: int, fold_count: Array) -> None:
    """Add one rounding to each of the `depth` rows of the chain that leads to `row`."""
    for _ in range(depth):
        row = int(indices[indptr[row]])
        fold_count[row] += 1


@inner
def _find_weight_range(data: Array, start: int, stop: int, weight_range: Array, row: int) -> None:
    """Store the minimum non-zero and the maximum magnitude of data[start:stop]."""
    min_magnitude = np.inf
    max_magnitude = 0.0
    for entry in range(start, stop):
        magnitude = abs(data[entry])
        min_magnitude = min(min_magnitude, magnitude if magnitude else np.inf)
        max_magnitude = max(max_magnitude, magnitude)
    weight_range[0, row] = min_magnitude
    weight_range[1, row] = max_magnitude

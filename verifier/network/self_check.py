"""Compares a lowered network with onnxruntime at a few points, to detect a misread model."""

from collections.abc import Callable

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.errors import InputError
from verifier.network.enclosure import Enclosure, estimate_enclosure
from verifier.network.graph import RELU, SELECT, STEP, Network, TensorLayer
from verifier.network.nonlinear_operators import FLOOR, PRODUCT, is_smooth
from verifier.network.smooth_bounds import compute_interval

_INPUT_SCALES = 0.1, 3.0, 200.0
_TOLERANCE_FACTOR = 8.0  # errors are added in squares, which correlated errors can exceed


def check_against_runtime(
    network: Network, variables: Ints, run_model: Callable[[Floats], Floats]
) -> None:
    """Raise InputError unless `run_model` returns the values of `variables`, up to rounding."""
    points = np.random.default_rng(0).normal(size=(len(_INPUT_SCALES), network.input_count))
    points *= np.array(_INPUT_SCALES)[:, None]
    points = points.astype(np.float16).astype(np.float64)  # exact in every input type
    enclosure = estimate_enclosure(network)
    batch = network.evaluate(points)
    with np.errstate(all="ignore"):  # a NaN tolerance accepts any value
        deviations = np.sqrt(_propagate_variances(network, enclosure, batch))
    tolerances = _TOLERANCE_FACTOR * deviations + 1e-6 * np.abs(batch) + 1e-30
    for point, values, tolerance in zip(points, batch.T, tolerances.T, strict=True):
        actual = run_model(point)
        if len(actual) != len(variables):
            raise InputError(f"was misread: {len(variables)} outputs instead of {len(actual)}")
        may_overflow = not (np.abs(values) < enclosure.max_bound).all()
        if may_overflow or _has_ambiguous_gate(network, values, tolerance):
            continue
        is_wrong = np.isfinite(actual) & (np.abs(actual - values[variables]) > tolerance[variables])
        for index in np.flatnonzero(is_wrong):
            variable = variables[index]
            if not _matches_placeholder(network, variable, actual[index], values, tolerance):
                raise InputError(
                    f"was misread: output {index} is {values[variable]:.7g} here, "
                    f"and {actual[index]:.7g} in onnxruntime"
                )


def _has_ambiguous_gate(network: Network, values: Floats, tolerance: Floats) -> bool:
    """Whether a score is so close to 0, or a Floor to a jump, that the runtime may differ."""
    for rows, layer in network.iterate_tensor_layers():
        if layer.kind == FLOOR and (tolerance[rows] >= 0.5).any():  # 1 if it may jump
            return True
        if layer.kind == STEP:
            (scores,) = layer.gate_operands
            if (np.abs(values[scores]) <= tolerance[scores] + layer.bias).any():
                return True
    return False


def _propagate_variances(network: Network, enclosure: Enclosure, values: Floats) -> Floats:
    """Sum the squares of the rows' error bounds, for each variable (rows) and point (columns)."""
    variances = np.zeros(values.shape)
    base = enclosure.base[:, None]
    rate = enclosure.rate[:, None]
    has_operand_error = enclosure.operand_rate.any()
    for rows, layer in network.iterate_tensor_layers():
        if layer.kind == STEP:
            continue
        operands = values.take(layer.operands, axis=0)
        magnitudes = np.abs(operands)
        if layer.kind == SELECT:
            condition, then, otherwise = layer.gate_operands
            absolute_sum = np.abs(values[rows])
            variance = np.where(values[condition], variances[then], variances[otherwise])
        else:
            absolute_sum = layer.affine.apply_absolute(magnitudes)
            variance = _inherit_variances(layer, variances)
        error = base[rows] + rate[rows] * absolute_sum
        if has_operand_error:
            error += enclosure.operand_rate[rows, None] * magnitudes.max(axis=0, initial=0)
        variance += error * error
        if layer.kind == RELU:
            z = layer.affine.apply(operands) + layer.bias[:, None]
            variance = np.where(z < -_TOLERANCE_FACTOR * np.sqrt(variance), 0, variance)
        elif layer.kind == PRODUCT:
            squares = values[layer.factors] ** 2
            variance = 2 * (squares[::-1] * variances[layer.factors]).sum(axis=0)
            variance += variances[layer.factors].prod(axis=0)
        elif is_smooth(layer.kind):
            z = layer.affine.apply(operands) + layer.bias[:, None]
            radius = _TOLERANCE_FACTOR * np.sqrt(variance)
            low, high = compute_interval(layer.kind, (z - radius).ravel(), (z + radius).ravel())
            value = values[rows].ravel()  # a function that saturates puts it at one end
            distance = np.maximum(high - value, value - low).reshape(z.shape)
            variance = (distance / _TOLERANCE_FACTOR) ** 2
            variance += enclosure.activation_error[rows, None] ** 2
        variances[rows] = variance
    return variances


def _inherit_variances(layer: TensorLayer, variances: Floats) -> Floats:
    """The m terms that read one variable have the same error, and (sum w)^2 <= m sum w^2."""
    inherited = variances.take(layer.operands, axis=0)
    fan_in = layer.affine.fan_in
    if fan_in > 1 and layer.operands.size:
        offsets = layer.operands - layer.operands.min()
        inherited *= np.minimum(np.bincount(offsets)[offsets], fan_in)[:, None]
    return layer.affine.map_weights(np.square).apply(inherited)


def _matches_placeholder(
    network: Network, variable: int, actual: float, values: Floats, tolerances: Floats
) -> bool:
    if (placeholder := network.output_placeholders.get(int(variable))) is None:
        return False
    if placeholder.refusal:
        return True
    logits = placeholder.sign * values[list(placeholder.logits)]
    logits -= logits.max()
    tolerance = 2 * tolerances[list(placeholder.logits)].max() + max(1e-5, 16 * network.roundoff)
    if placeholder.position is None:
        possible_labels = np.array(placeholder.labels)[logits >= -tolerance]
        return not np.isfinite(tolerance) or actual in possible_labels
    expected = logits[placeholder.position] - np.log(np.exp(logits).sum())
    if placeholder.logarithmic:
        return not abs(actual - expected) > tolerance * (1 - expected)
    return not abs(actual - np.exp(expected)) > tolerance

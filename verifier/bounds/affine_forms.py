"""Affine lower bounds in the inputs, by back-substitution in float64.

A row is z = W v + b + e, with |e| <= error, v = activate(z) and lower <= z <= upper. For a
coefficient c on v, and any multiplier m,

    c v >= m (W v + b) - |m| error + min over z in [lower, upper] of (c activate(z) - m z).

The minimum is at a bound or at 0. Any m is valid, so the rounding of a slope needs no allowance.
"""

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.budget import Budget
from verifier.network.graph import LINEAR, RELU, slice_rows
from verifier.numerics.rounding import MAX_MAGNITUDE, TERM_ERROR, UNDERFLOW_ERROR

_MAX_BATCH_VALUES = 2**23  # coefficients that are held at once


def compute_affine_lower_bounds(
    network: BoundedNetwork, rows: Ints, sign: float, budget: Budget
) -> tuple[Floats, Floats]:
    """Return (matrix, offset) with matrix @ x + offset <= sign * v[rows] on the box of `network`.

    `network` must consist of linear rows and ReLUs. Where a value is too large for the rounding
    allowances, the row of the matrix is 0 and the offset is -inf. Raises DeadlineExceeded.
    """
    if not np.isin(network.kind, (LINEAR, RELU)).all():
        raise ValueError("back-substitution requires a network of linear rows and ReLUs")
    matrix = np.zeros((len(rows), network.input_count))
    offset = np.full(len(rows), -np.inf)
    if not (np.abs([network.lower, network.upper]) <= MAX_MAGNITUDE).all():
        return matrix, offset
    batch_size = max(_MAX_BATCH_VALUES // network.size, 1)
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        matrix[batch], offset[batch] = _substitute_backward(network, rows[batch], sign, budget)
    has_overflowed = ~(np.isfinite(offset) & np.isfinite(matrix).all(axis=1))
    matrix[has_overflowed] = 0
    offset[has_overflowed] = -np.inf
    return matrix, offset


def _substitute_backward(
    network: BoundedNetwork, rows: Ints, sign: float, budget: Budget
) -> tuple[Floats, Floats]:
    magnitudes = np.maximum(np.abs(network.lower), np.abs(network.upper))
    error = network.error
    coefficients = np.zeros((network.size, len(rows)))
    coefficients[rows, np.arange(len(rows))] = sign
    offset = np.zeros(len(rows))
    absolute_sum = np.zeros(len(rows))  # of all the terms, with each variable at its magnitude
    for layer in reversed(network.layers):
        budget.check()
        multipliers = coefficients[layer]
        if network.kind[layer.start] == RELU:
            absolute_sum += magnitudes[layer] @ np.abs(multipliers)
            multipliers, intercepts = _relax_relus(
                multipliers, network.lower[layer, None], network.upper[layer, None]
            )
            offset += intercepts.sum(axis=0)
        weights = slice_rows(network.weights, layer.start, layer.stop)
        bias = network.bias[layer]
        offset += bias @ multipliers - error[layer] @ np.abs(multipliers)
        row_sums = abs(weights) @ magnitudes + np.abs(bias) + error[layer] + magnitudes[layer]
        absolute_sum += row_sums @ np.abs(multipliers)
        coefficients[: layer.start] += weights[:, : layer.start].T @ multipliers
    # The offset is a sum of at most 3 terms a row, and a coefficient of at most 1, so both are off
    # by less than (3 size + 4) u of `absolute_sum`. The rest of the allowance of (8 size + 16) u
    # covers a caller's evaluation of matrix @ x + offset in float64.
    offset -= (network.size + 2) * TERM_ERROR * absolute_sum + network.size * UNDERFLOW_ERROR
    return coefficients[: network.input_count].T, offset


def _relax_relus(coefficients: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return (m, t) with c relu(z) >= m z + t on [`lower`, `upper`], for c in `coefficients`."""
    is_unstable = (lower < 0) & (upper > 0)
    tangent_slopes = np.where(upper > -lower, 1.0, 0.0)  # exact for a stable ReLU
    chord_slopes = upper / np.where(is_unstable, upper - lower, 1)
    slopes = np.where(is_unstable & (coefficients < 0), chord_slopes, tangent_slopes)
    multipliers = coefficients * slopes
    candidates = [
        coefficients * np.maximum(z, 0) - multipliers * z
        for z in (lower, upper, np.clip(0, lower, upper))
    ]
    return multipliers, np.min(candidates, axis=0)

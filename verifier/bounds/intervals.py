"""Interval arithmetic, rounded outward."""

from dataclasses import replace

import numpy as np

from verifier.arrays import Array
from verifier.bounds.bounded_network import BoundedNetwork, Bounds
from verifier.bounds.context import BoundContext
from verifier.bounds.row_errors import BOUND, FACTOR, OFFSET, RowErrors
from verifier.bounds.value_range import get_value_range
from verifier.numerics.jit import kernel
from verifier.numerics.rounding import TERM_ERROR, UNDERFLOW_ERROR
from verifier.proof.steps import IntervalStep

_CALL_WORK, _ROW_WORK, _ENTRY_WORK = 2e-5, 1e-8, 1.5e-9


def propagate_intervals(
    network: BoundedNetwork, context: BoundContext, rows: slice | None = None
) -> BoundedNetwork:
    """Narrow the bounds and the errors of `rows`, by default all, from what they read."""
    rows = rows or slice(network.input_count, network.size)
    errors = RowErrors(network.errors.fixed, network.errors.rounding.copy())
    bounds = Bounds(network.lower.copy(), network.upper.copy())
    indptr, indices, data = network.system.arrays
    equations = indptr, indices, data, network.bias, network.kind
    limits = errors.fixed, errors.rounding, bounds.lower, bounds.upper
    _sweep_rows(*equations, *limits, rows.start, rows.stop)
    entry_count = int(indptr[rows.stop] - indptr[rows.start])
    context.budget.charge(_CALL_WORK + _ROW_WORK * network.size + _ENTRY_WORK * entry_count)
    result = replace(network, bounds=bounds, errors=errors)
    step = IntervalStep(np.array([rows.start, rows.stop], np.int32))
    context.recorder.record_step(network, result, step)
    return result


@kernel
def _sweep_rows(
    indptr: Array,
    indices: Array,
    data: Array,
    bias: Array,
    kind: Array,
    fixed_error: Array,
    rounding_error: Array,
    lower: Array,
    upper: Array,
    start: int,
    stop: int,
) -> None:
    midpoints = np.empty(stop)
    radii = np.empty(stop)
    for i in range(stop):
        if i >= start:
            centre = bias[i]
            radius = absolute_sum = operand_sum = 0.0
            for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
                j = np.uint32(indices[entry])
                centre += data[entry] * midpoints[j]
                radius += abs(data[entry]) * radii[j]
                absolute_sum += abs(data[entry] * midpoints[j])
                operand_sum += abs(midpoints[j]) + radii[j]
            error = rounding_error[OFFSET, i] + rounding_error[FACTOR, i] * (absolute_sum + radius)
            if error < rounding_error[BOUND, i]:
                rounding_error[BOUND, i] = error
            radius += fixed_error[i] + rounding_error[BOUND, i]
            absolute_sum += abs(bias[i]) + radius
            radius += (indptr[i + 1] - indptr[i] + 2) * TERM_ERROR * absolute_sum
            if operand_sum > 0:
                radius += UNDERFLOW_ERROR
            if centre - radius > lower[i]:  # false for a NaN
                lower[i] = centre - radius
            if centre + radius < upper[i]:
                upper[i] = centre + radius
        low, high = get_value_range(kind[i], lower[i], upper[i])
        midpoints[i] = (low + high) / 2
        radii[i] = (high - low) / 2
